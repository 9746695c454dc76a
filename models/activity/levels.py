"""Low, medium and high: the thresholds, and the level of a value.

The paper (section 4.2) fixes the thresholds at 15 and 25, which suits only Milan's units. They can also be
fitted, for each area or for the whole network.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

UNKNOWN_LEVEL, LOW, MEDIUM, HIGH = -1, 0, 1, 2
LOW_SHARE, HIGH_SHARE = 0.71, 0.11
# One pair for the whole network needs far fewer values than a pair for each area.
MAX_SAMPLE_VALUES, MAX_NETWORK_SAMPLE_VALUES = 12_000_000, 2_000_000

MIN_SAMPLE_SLOTS = 48

ThresholdRule = tuple[float, float] | Literal["auto", "per-area"]


@dataclass(frozen=True)
class LevelThresholds:
    """One pair for each area."""

    low: np.ndarray
    high: np.ndarray

    def classify_activity(self, activity: np.ndarray) -> np.ndarray:
        """Return the level of each value of `activity` (..., areas).

        It is low below the first threshold or at zero, high above the second, and `UNKNOWN_LEVEL` for NaN.
        """
        above_low = (activity >= self.low) & (activity > 0)
        return above_low.astype(np.int8) + (activity > self.high) - np.isnan(activity)


def parse_threshold_rule(text: str) -> ThresholdRule:
    """Parse `text`, which is `auto`, `per-area`, or a pair of thresholds.

    >>> parse_threshold_rule("15,25")
    (15.0, 25.0)
    """
    if text in ("auto", "per-area"):
        return "auto" if text == "auto" else "per-area"
    low, high = map(float, text.split(","))
    return low, high


class ThresholdSampler:
    """A bounded sample of `slot_count` slots of `area_count` areas, for fitting thresholds under `rule`."""

    def __init__(self, rule: ThresholdRule, slot_count: int, area_count: int) -> None:
        self._rule, self._slot_count = rule, 0
        self._stride = compute_sample_stride(rule, slot_count, area_count)
        self._sampled_rows = [np.empty((0, area_count), np.float32)]

    def add_slots(self, activity: np.ndarray) -> None:
        """Sample from the next consecutive slots of `activity` (slots, areas)."""
        self._sampled_rows.append(activity[-self._slot_count % self._stride :: self._stride].copy())
        self._slot_count += len(activity)

    def fit_thresholds(self) -> LevelThresholds:
        """Return the areas' thresholds, fitted on the sample."""
        self._sampled_rows = [np.vstack(self._sampled_rows)]
        return fit_thresholds(self._rule, self._sampled_rows[0])

    def fit_zone_thresholds(self, averaging_matrix: Any, area_thresholds: LevelThresholds) -> LevelThresholds:
        """Return thresholds for zones, whose activity is the areas' times `averaging_matrix` (areas, zones).

        Unless the rule is `per-area`, zones share the pair in `area_thresholds`. Call `fit_thresholds` first.
        """
        pair = float(area_thresholds.low[0]), float(area_thresholds.high[0])
        return fit_thresholds(
            self._rule if self._rule == "per-area" else pair, self._sampled_rows[0] @ averaging_matrix
        )


def compute_sample_stride(rule: ThresholdRule, slot_count: int, area_count: int) -> int:
    """Return the stride that samples as many as `rule` needs of `slot_count` * `area_count` values.

    It is coprime with the slots in a week, so that every time of week is sampled equally.
    """
    max_value_count = MAX_SAMPLE_VALUES if rule == "per-area" else MAX_NETWORK_SAMPLE_VALUES
    stride = max(1, -(-slot_count * area_count // max_value_count))
    # However many areas there are, the sample covers the times of day.
    stride = min(stride, max(1, slot_count // MIN_SAMPLE_SLOTS))
    while np.gcd(stride, 2 * 3 * 7) > 1:
        stride += 1
    return stride


def fit_thresholds(rule: ThresholdRule, activity: np.ndarray) -> LevelThresholds:
    """Fit thresholds under `rule` on `activity` (slots, areas), which is NaN where unknown."""
    if rule == "per-area":
        low, high = _compute_terciles(activity)
    else:
        pair = _fit_network_thresholds(activity) if rule == "auto" else rule
        low, high = (np.full(activity.shape[1], value) for value in pair)
    return LevelThresholds(low.astype(np.float32), high.astype(np.float32))


def _compute_terciles(activity: np.ndarray) -> np.ndarray:
    if not len(activity):
        return np.zeros((2, activity.shape[1]))
    # One sort, which puts NaN last, is far quicker than nanquantile's loop over columns.
    sorted_values = np.sort(activity.T, axis=1)
    rank = np.maximum(np.isfinite(sorted_values).sum(axis=1) - 1, 0)[:, None] * np.array([1, 2]) / 3
    below, above = (
        np.take_along_axis(sorted_values, round_rank(rank).astype(int), axis=1)
        for round_rank in (np.floor, np.ceil)
    )
    return np.nan_to_num(below + (above - below) * (rank % 1)).T


def _fit_network_thresholds(activity: np.ndarray) -> tuple[float, float]:
    """Fit one pair. Areas that never had activity are excluded, or their zeros would set the thresholds."""
    positive = activity > 0
    sorted_values = np.sort(activity[positive])
    if not len(sorted_values):
        return 0.0, 0.0
    value_count = int(np.isfinite(activity).sum(axis=0)[positive.any(axis=0)].sum())
    zero_count = value_count - len(sorted_values)
    return _find_threshold_at_rank(
        sorted_values, LOW_SHARE * value_count - zero_count
    ), _find_threshold_at_rank(sorted_values, (1 - HIGH_SHARE) * value_count - zero_count)


def _find_threshold_at_rank(sorted_values: np.ndarray, rank: float) -> float:
    """Return a threshold with about `rank` of `sorted_values` below it, between two distinct values."""
    value = sorted_values[int(np.clip(rank, 0, len(sorted_values) - 1))]
    first, last = (
        np.searchsorted(sorted_values, value, "left"),
        np.searchsorted(sorted_values, value, "right"),
    )
    cut_index = first if rank - first <= last - rank else last
    if cut_index == len(sorted_values):
        return float(value)
    return (float(sorted_values[cut_index - 1] if cut_index else 0) + float(sorted_values[cut_index])) / 2
