"""Multinomial logistic regression that chooses its own penalties.

Labels range from fifty to half a million, and a group of inputs may be decisive on one network and noise
on the next. Each group therefore has its own Gaussian prior, whose width maximises the marginal likelihood
(MacKay's evidence updates under the Laplace approximation). That needs no validation split, so the fit
uses every label and does not depend on their order.

Some inputs come as one column per class, such as the share of a subscriber's contacts in each age group.
Such a block gets one *shared* weight, for homophily, which starts out positive and which few
labels suffice to correct. Its cross-class weights, such as young calling middle-aged, are deviations
from that, used only as far as the labels support them.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, combinations
from typing import Self

import numpy as np

from models.blocks import iter_blocks

_MAX_ITERATIONS = 40
_CHUNK_ROWS = 1024  # bounds the intermediate results, which then stay in the CPU cache
_CONVERGENCE_TOLERANCE = 2e-3
_INTERCEPT, _SHARED, _CROSS_CLASS = -1, -2, -3
# The prior scale of each kind of weight on a standardised input. The hyperprior counts as four observations.
_PRIOR_SCALES = {_INTERCEPT: 0.4, _SHARED: 0.15, _CROSS_CLASS: 0.02}
_DEFAULT_PRIOR_SCALE = 0.2
_HYPERPRIOR_STRENGTH = 4.0


def softmax(scores: np.ndarray) -> np.ndarray:
    """Convert `scores` (rows, classes) to probabilities that sum to one in each row."""
    by_class = np.array(scores.T, order="C")  # NumPy is many times slower at reducing short rows
    exponentials = np.exp(by_class - by_class.max(axis=0))
    return (exponentials / exponentials.sum(axis=0)).T


class SoftmaxClassifier:
    """A Bayesian linear classifier over `class_count` classes.

    Its input columns are `block_count` blocks of one column per class, then groups of `group_sizes` columns.
    """

    STATE_FIELDS = ("_centre", "_intercept", "_weights", "_posterior_covariance")

    def __init__(self, class_count: int, group_sizes: Sequence[int], block_count: int = 0) -> None:
        self._class_count, self._group_sizes, self._block_count = class_count, group_sizes, block_count
        self._centre = self._intercept = self._weights = self._posterior_covariance = np.zeros(0, np.float32)

    def fit(self, inputs: np.ndarray, labels: np.ndarray) -> Self:
        """Learn the weights from `inputs` (rows, columns) and their class indices `labels` (rows,)."""
        return self.fit_chunks([inputs], labels, [])

    def fit_chunks(
        self, chunks: Iterable[np.ndarray], labels: np.ndarray, unlabelled: Iterable[np.ndarray]
    ) -> Self:
        """Like `fit`, for inputs in consecutive `chunks` of rows.

        The `unlabelled` chunks only help to scale the columns, since a few labelled rows may not cover the
        range of later inputs.
        """
        column_count = self._block_count * self._class_count + sum(self._group_sizes)
        design, row_count = np.ones((len(labels), column_count + 1), np.float32), 0
        for rows in chunks:
            design[row_count : row_count + len(rows), :-1] = rows
            row_count += len(rows)
        chunks = chain(iter_blocks(design[:, :-1], _CHUNK_ROWS), unlabelled)
        centre, scale = _compute_column_scales(chunks, column_count, self._class_count, self._block_count)
        design[:, :-1] -= centre.astype(np.float32)
        design[:, :-1] /= scale.astype(np.float32)
        weights, covariance = _maximise_posterior(
            design, labels, self._class_count, self._group_sizes, self._block_count
        )
        self._centre, self._intercept = centre.astype(np.float32), weights[-1].astype(np.float32)
        self._weights = (weights[:-1] / scale[:, None]).astype(np.float32)
        # Reduced to its effect on the difference between two classes' scores.
        self._posterior_covariance = (covariance[:-1, :-1] / np.outer(scale, scale)).astype(np.float32)
        return self

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """Return probabilities (rows, classes) for `inputs`, flattened where the weights are uncertain."""
        inputs = inputs.astype(np.float32, copy=False) - self._centre
        variance = np.einsum("ij,ij->i", inputs @ self._posterior_covariance, inputs)
        scores = inputs @ self._weights + self._intercept
        return softmax(scores / np.sqrt(1 + np.pi / 8 * variance)[:, None])


def _compute_column_scales(
    chunks: Iterable[np.ndarray], column_count: int, class_count: int, block_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's centre and scale, pooled within a block. A constant column's scale is inf."""
    row_count, (origin, total, square_total) = 0, np.zeros((3, column_count))
    for rows in chunks:
        if not row_count:  # measured from a row, a constant column's variance is exactly zero
            origin = rows[0].astype(np.float64)
        offsets, row_count = rows - origin, row_count + len(rows)
        total += offsets.sum(axis=0)
        square_total += np.einsum("ij,ij->j", offsets, offsets)
    mean_offset = total / max(row_count, 1)
    centre = origin + mean_offset
    # Zero is neutral in a block, so a centre estimated from few rows is shrunk towards it.
    centre[: block_count * class_count] *= row_count / (row_count + 10)
    variance = np.maximum(square_total / max(row_count, 1) - mean_offset**2, 0)
    variance += (origin + mean_offset - centre) ** 2
    pooled = variance[: block_count * class_count].reshape(block_count, class_count)
    pooled[:] = pooled.mean(axis=1, keepdims=True)
    return centre, np.where(variance > 1e-12, np.sqrt(variance), np.inf)


def _maximise_posterior(
    design: np.ndarray, labels: np.ndarray, class_count: int, group_sizes: Sequence[int], block_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Alternate Newton steps with evidence updates of the penalties. Return the weights and covariance."""
    basis = _build_parameter_basis(design.shape[1], class_count, block_count)
    by_column = np.repeat(
        [_CROSS_CLASS, *range(len(group_sizes)), _INTERCEPT], [block_count * class_count, *group_sizes, 1]
    )
    group = np.concatenate([np.repeat(by_column, class_count - 1), np.full(block_count, _SHARED)])
    prior_variance = np.array([_PRIOR_SCALES.get(g, _DEFAULT_PRIOR_SCALE) for g in group]) ** 2
    precision = 1 / prior_variance
    homophily = (group == _SHARED) / max(block_count, 1)
    targets = np.eye(class_count)[labels]

    def expand_weights(theta: np.ndarray) -> np.ndarray:
        return (basis @ (homophily + theta)).reshape(-1, class_count)

    def evaluate_loss(theta: np.ndarray) -> tuple[np.ndarray, float]:
        probabilities = softmax((design @ expand_weights(theta).astype(np.float32)).astype(np.float64))
        return probabilities, 0.5 * precision @ theta**2 - np.log(probabilities[targets > 0] + 1e-300).sum()

    theta = np.zeros(len(group))
    for _ in range(_MAX_ITERATIONS):
        probabilities, loss = evaluate_loss(theta)
        covariance = np.linalg.inv(
            basis.T @ _compute_hessian(design, probabilities) @ basis + np.diag(precision)
        )
        gradient = design.T @ (targets - probabilities).astype(np.float32)
        step = covariance @ (basis.T @ gradient.ravel() - precision * theta)
        while (trial := evaluate_loss(theta + step))[1] > loss + 1e-6 * abs(loss):
            step /= 2
        theta += step
        if np.abs(trial[0] - probabilities).max(initial=0) < _CONVERGENCE_TOLERANCE:
            break
        effective_parameters = 1 - precision * np.diag(covariance)
        for in_group in (group == g for g in np.unique(group)):
            squares = theta[in_group] @ theta[in_group] + _HYPERPRIOR_STRENGTH * prior_variance[in_group]
            precision[in_group] = (effective_parameters[in_group].sum() + _HYPERPRIOR_STRENGTH) / squares
    by_class = (basis @ covariance @ basis.T).reshape(2 * (design.shape[1], class_count))
    return expand_weights(theta), np.einsum(
        "iajb,ab->ij", by_class, np.eye(class_count) - 1 / class_count
    ) * 2 / (class_count - 1)


def _build_parameter_basis(column_count: int, class_count: int, block_count: int) -> np.ndarray:
    """Return the map from parameters to weights: class contrasts by column, then shared weights by block."""
    contrasts = np.linalg.svd(np.eye(class_count) - 1 / class_count)[0][:, :-1]
    shared = np.zeros((column_count * class_count, block_count))
    shared[: block_count * class_count**2] = np.kron(np.eye(block_count), np.eye(class_count).reshape(-1, 1))
    return np.hstack([np.kron(np.eye(column_count), contrasts), shared])


def _compute_hessian(design: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the Hessian of the log loss with respect to the weights."""
    column_count, class_count = design.shape[1], probabilities.shape[1]
    hessian = np.zeros((column_count, class_count, column_count, class_count))
    for a, b in combinations(range(class_count), 2):
        row_scales = np.sqrt(probabilities[:, a] * probabilities[:, b]).astype(np.float32)
        block = np.zeros((column_count, column_count))
        for start in range(0, len(design), _CHUNK_ROWS):
            scaled = design[start : start + _CHUNK_ROWS] * row_scales[start : start + _CHUNK_ROWS, None]
            block += scaled.T @ scaled
        hessian[:, a, :, b] = hessian[:, b, :, a] = -block
        hessian[:, a, :, a] += block
        hessian[:, b, :, b] += block
    return hessian.reshape(column_count * class_count, -1)
