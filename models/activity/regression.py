"""One linear regression for each horizon and each group of areas with similar event rates.

Each day adds its samples to exponentially decaying normal equations, which are regularised towards prior
weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models.activity.local_time import HORIZON_SLOTS, SLOTS_PER_DAY
from models.activity.window_sums import HorizonSet

# Areas are grouped by their mean number of events in a slot.
GROUP_BIN_EDGES = np.array([0.5, 5.0, 40.0])
GROUP_COUNT = len(GROUP_BIN_EDGES) + 1
DAILY_FORGETTING_FACTOR = 0.95
# The errors of neighbouring origins overlap, so a longer horizon has fewer independent samples.
PRIOR_STRENGTH = 50.0 * HORIZON_SLOTS[:, None] ** 0.65


@dataclass(frozen=True)
class FeatureSpec:
    """A feature's `prior_weight`, its weight's half-life beyond a day, and its `min_weight`.

    Each weight is one number, or one for each of `HORIZON_SLOTS`.
    """

    prior_weight: np.ndarray | float
    far_half_life_days: float
    min_weight: np.ndarray | float = -np.inf


@dataclass(frozen=True)
class Features:
    """`by_origin` is (features, origins, areas), and each of `by_target` (horizons, origins, areas)."""

    by_origin: np.ndarray
    by_target: list[np.ndarray]


def assign_groups(mean_activity: np.ndarray, event_size: np.ndarray) -> np.ndarray:
    """Return a mask (groups, areas), from each area's `mean_activity` per slot and its `event_size`."""
    groups = GROUP_BIN_EDGES.searchsorted(mean_activity / event_size)
    return (groups == np.arange(GROUP_COUNT)[:, None]).astype(np.float32)


class HorizonRegression:
    """A regression on the features of `specs`, whose `weights` have shape (groups, horizons, features)."""

    STATE_FIELDS = ("weights", "_sums")

    def __init__(self, specs: Sequence[FeatureSpec]) -> None:
        by_horizon = np.zeros(len(HORIZON_SLOTS))
        prior = np.column_stack([spec.prior_weight + by_horizon for spec in specs])
        self._min_weights = np.column_stack([spec.min_weight + by_horizon for spec in specs])
        self._far_half_life_days = np.array([spec.far_half_life_days for spec in specs], np.float32)
        # The normal equations: the Gram matrix, with the right-hand side as its last column.
        identity = np.broadcast_to(np.eye(len(specs)), (*prior.shape, len(specs)))
        self._prior_sums = PRIOR_STRENGTH[..., None] * np.dstack([identity, prior])
        self._sums = np.zeros((GROUP_COUNT, *self._prior_sums.shape))
        self.weights = np.tile(prior, (GROUP_COUNT, 1, 1)).astype(np.float32)

    def apply_weights(self, features: Features, groups: np.ndarray, horizons: HorizonSet) -> np.ndarray:
        """Return the weighted sum (`horizons`, origins, areas) of `features`, for the mask `groups`."""
        weights, origin_feature_count = horizons.basis @ self.weights, len(features.by_origin)
        if horizons.slots[-1] > SLOTS_PER_DAY:
            extra_days = np.maximum(horizons.slots[:, None] / SLOTS_PER_DAY - 1, 0).astype(np.float32)
            weights *= np.exp2(-extra_days / self._far_half_life_days)
        by_group = groups[:, None, None] * features.by_origin
        result = weights[..., :origin_feature_count].swapaxes(0, 1).reshape(len(horizons.slots), -1) @ (
            by_group.reshape(GROUP_COUNT * origin_feature_count, -1)
        )
        result = result.reshape(features.by_target[0].shape)
        for values, weight in zip(features.by_target, weights.T[origin_feature_count:], strict=True):
            result += values * (weight @ groups)[:, None]
        return result

    def update_weights(self, samples: np.ndarray, weight: np.ndarray, groups: np.ndarray) -> None:
        """Learn from a day's `samples` of shape (features + 1, horizons, origins, areas).

        Their last entry is the response. `weight` lacks their first axis, and `groups` is a mask.
        """
        rows = samples.reshape(len(samples), len(HORIZON_SLOTS), -1).swapaxes(0, 1)
        for group in np.flatnonzero(groups.any(axis=1)):
            weighted = rows[:, :-1] * (weight * groups[group]).reshape(len(rows), 1, -1)
            self._sums[group] = DAILY_FORGETTING_FACTOR * self._sums[group] + weighted @ rows.swapaxes(1, 2)
            sums = self._sums[group] + self._prior_sums
            solution = np.linalg.solve(sums[..., :-1], sums[..., -1:])[..., 0]
            self.weights[group] = np.maximum(solution, self._min_weights)
