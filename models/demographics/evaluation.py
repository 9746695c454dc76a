"""Scores on held-out labels: the paper's tables, and accuracy by position in the graph."""

from dataclasses import dataclass

import numpy as np

from models.demographics.population import UNKNOWN_CLASS, AttributedGraph, PredictionBasis
from models.demographics.pps import UNASSIGNED, scale_to_pyramid
from models.demographics.predictor import AttributePredictor
from models.demographics.topology import UNREACHED, SeedDistance, count_seed_neighbours

PPS_SHARES = (1, 1 / 2, 1 / 4, 1 / 8)
VALIDATION_SHARE = 0.3
# Each band's lowest value. The degrees are the paper's, with its wide second band split in three.
_BAND_LOWER_BOUNDS = {
    "seeds": (0, 1, 2, 3, 4),
    "distance": (1, 2, 3, 4, UNREACHED),
    "degree": (0, 3, 6, 11, 30, 49, 67, 101),
}


def mask_validation_labels(labels: np.ndarray, share: float = VALIDATION_SHARE, seed: int = 0) -> np.ndarray:
    """Return a copy of `labels` (nodes,) with a `share` of them masked, sampled with the random `seed`."""
    labelled_nodes = np.random.default_rng(seed).permutation(np.flatnonzero(labels >= 0))
    seeds = labels.copy()
    seeds[labelled_nodes[round((1 - share) * len(labelled_nodes)) :]] = UNKNOWN_CLASS
    return seeds


@dataclass(frozen=True)
class ClassificationScore:
    """One method's predictions for the held-out labels. A missing one is replaced by the seeds' shares."""

    nodes: np.ndarray
    true_classes: np.ndarray
    probabilities: np.ndarray
    pyramid: np.ndarray

    @property
    def is_correct(self) -> np.ndarray:
        """Whether each node's most probable class is its true class."""
        return self.probabilities.argmax(axis=1) == self.true_classes

    @property
    def accuracy(self) -> float:
        """The share of nodes that are classified correctly."""
        return float(self.is_correct.mean())

    @property
    def balanced_accuracy(self) -> float:
        """The mean of the accuracies within each class."""
        return float(
            np.mean([self.is_correct[self.true_classes == k].mean() for k in np.unique(self.true_classes)])
        )

    @property
    def auc(self) -> float:
        """For two classes, the probability that a member of the first is ranked above one of the second."""
        first, second = (np.sort(self.probabilities[self.true_classes == k, 0]) for k in (0, 1))
        rank_sums = np.searchsorted(second, first, "left") + np.searchsorted(second, first, "right")
        return float(rank_sums.mean() / 2 / len(second)) if len(first) and len(second) else np.nan

    @property
    def calibration_error(self) -> float:
        """The mean gap between confidence and accuracy, over ten bands of confidence."""
        confidence = self.probabilities.max(axis=1)
        gaps = np.bincount((confidence * 10).astype(int), confidence - self.is_correct)
        return float(np.abs(gaps).sum() / len(confidence))

    def compute_pps_accuracy(self, q: float) -> float:
        """Return the accuracy on the share `q` of nodes that PPS assigns, using the seeds' pyramid."""
        assigned = scale_to_pyramid(self.probabilities, self.pyramid, q)
        is_assigned = assigned != UNASSIGNED
        return (
            float(np.mean(assigned[is_assigned] == self.true_classes[is_assigned]))
            if is_assigned.any()
            else np.nan
        )

    def compute_accuracy_by_group(self, groups: np.ndarray) -> dict[int, tuple[int, float]]:
        """Return `(node count, accuracy)` for each distinct value of `groups` (nodes,)."""
        return {
            int(g): (int(np.sum(groups == g)), float(self.is_correct[groups == g].mean()))
            for g in np.unique(groups)
        }


def score_method(
    population: AttributedGraph, seeds: np.ndarray, labels: np.ndarray, class_count: int, method: str
) -> ClassificationScore:
    """Fit `method`, or `majority`, to `seeds` on `population`, and score it on the rest of `labels`.

    `seeds` and `labels` have shape (nodes,), and hold indices below `class_count` or `UNKNOWN_CLASS`.
    """
    nodes = np.flatnonzero(seeds != labels)
    pyramid = np.bincount(seeds[seeds >= 0], minlength=class_count) / np.count_nonzero(seeds >= 0)
    probabilities = np.tile(pyramid, (len(nodes), 1))
    if method != "majority":
        predictions = AttributePredictor(population, class_count, method).fit(seeds).predict(nodes)
        probabilities = np.where(
            predictions.basis[:, None] == PredictionBasis.NONE, probabilities, predictions.probabilities
        )
    return ClassificationScore(nodes, labels[nodes], probabilities, pyramid)


def compute_topology_bands(
    population: AttributedGraph, seeds: np.ndarray, nodes: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the lower bound of the band of each of `nodes` in `population`, by measure.

    The measures are the count of neighbours labelled in `seeds`, the distance to a seed, and the degree.
    """
    graph = population.graph
    distance = SeedDistance(graph, seeds)
    measures = {
        "seeds": count_seed_neighbours(graph, seeds, nodes),
        "distance": distance.hops[nodes],
        "degree": graph.degree[nodes],
    }
    return {
        name: np.take(_BAND_LOWER_BOUNDS[name], np.digitize(measures[name], _BAND_LOWER_BOUNDS[name]) - 1)
        for name in measures
    }


def format_band_name(measure: str, lower_bound: int) -> str:
    """Return the name of the band of `measure` that starts at `lower_bound`.

    >>> format_band_name("degree", 11), format_band_name("seeds", 4)
    ('11-29', '4+')
    """
    if lower_bound == UNREACHED:
        return "unreached"
    next_bound = min(
        (bound for bound in _BAND_LOWER_BOUNDS[measure] if bound > lower_bound), default=UNREACHED
    )
    if next_bound == UNREACHED:
        return f"{lower_bound}+"
    return str(lower_bound) if next_bound == lower_bound + 1 else f"{lower_bound}-{next_bound - 1}"
