"""A buffer of today's slots and the 24 hours before them, with the profile's baseline for each."""

import numpy as np

from models.activity.local_time import MAX_SLOTS_PER_DAY
from models.activity.noise import CountingNoise
from models.activity.window_sums import WINDOW_SLOTS, compute_log_ratio

# The channels of `RecentHistory.values`. A slot's roughness is half the squared change in its log ratio of
# actual to baseline activity, less the part that counting noise explains.
ACTUAL, BASELINE, OBSERVED, ROUGHNESS = range(4)
MAX_LOG_CHANGE = 0.7


class RecentHistory:
    """`values` has shape (channels, rows, `area_count`), and today's rows are `today_rows`.

    Unobserved entries are zero. `local_slots` has an entry for each of today's rows.
    """

    STATE_FIELDS = ("_previous_values", "_has_activity", "_has_leading_zeros")

    def __init__(self, area_count: int) -> None:
        self._values = np.zeros((4, WINDOW_SLOTS + MAX_SLOTS_PER_DAY, area_count), np.float32)
        self._has_activity = np.zeros(area_count, bool)
        self._has_leading_zeros = np.zeros(area_count, bool)
        self.local_slots = np.zeros(0, np.int64)

    @property
    def today_rows(self) -> range:
        return range(WINDOW_SLOTS, WINDOW_SLOTS + len(self.local_slots))

    @property
    def values(self) -> np.ndarray:
        return self._values[:, : WINDOW_SLOTS + len(self.local_slots)]

    @property
    def today_values(self) -> np.ndarray:
        return self.values[:, WINDOW_SLOTS:]

    @property
    def _previous_values(self) -> np.ndarray:
        return self._values[:, :WINDOW_SLOTS]

    @_previous_values.setter
    def _previous_values(self, values: np.ndarray) -> None:
        self._values[:, :WINDOW_SLOTS] = values

    def append_slots(
        self, activity: np.ndarray, baseline: np.ndarray, local_slots: np.ndarray, noise: CountingNoise
    ) -> None:
        """Append today's `activity` (NaN in a gap) and `baseline`, both (slots, areas), at `local_slots`.

        `noise` gives the counting noise that the roughness leaves out.
        """
        self.local_slots = np.concatenate([self.local_slots, local_slots])
        values, observed = self.values[:, -len(local_slots) :], np.isfinite(activity)
        if not self._has_activity.all():
            areas = np.flatnonzero(~self._has_activity)
            observed[:, areas] &= self._compute_in_service_mask(activity[:, areas], areas)
        values[ACTUAL], values[OBSERVED] = np.where(observed, activity, 0), observed
        np.multiply(baseline, values[OBSERVED], out=values[BASELINE])
        _fill_roughness(self.values[:, -len(local_slots) - 1 :], noise.event_size, noise.ratio_prior)

    def replace_baseline(self, baseline: np.ndarray, areas: np.ndarray, noise: CountingNoise) -> None:
        """Make `baseline` (today's slots, `areas`) the baseline of `areas`, and drop their earlier rows."""
        values = self.today_values[..., areas]
        values[BASELINE], values[ROUGHNESS] = baseline * values[OBSERVED], 0
        _fill_roughness(values, noise.event_size[areas], noise.ratio_prior[areas])
        self._previous_values[..., areas], self.today_values[..., areas] = 0, values

    def advance_day(self, level_change: np.ndarray) -> None:
        """Start a new day. The baseline is multiplied by the profile's `level_change` (areas,)."""
        self._previous_values = self.values[:, -WINDOW_SLOTS:]
        self._previous_values[BASELINE] *= level_change
        self.local_slots = self.local_slots[:0]

    def _compute_in_service_mask(self, activity: np.ndarray, areas: np.ndarray) -> np.ndarray:
        """Mask out zeros before an area's first activity, since the area may not have existed yet.

        The slot that ends such a run is masked out too, or one isolated call would become the area's
        baseline.
        """
        positive, row = activity > 0, np.arange(len(activity))[:, None]
        self._has_activity[areas] = started = positive.any(axis=0)
        first = np.where(started, positive.argmax(axis=0), len(activity))
        self._has_leading_zeros[areas] |= ((activity == 0) & (row < first)).any(axis=0)
        return row >= first + self._has_leading_zeros[areas]


def _fill_roughness(values: np.ndarray, event_size: np.ndarray, prior: np.ndarray) -> None:
    """Compute the roughness of `values` (channels, rows, areas) in place, from the second row on."""
    actual, baseline, observed, roughness = values
    log_ratio, shrunk_baseline = compute_log_ratio(actual, baseline, prior), baseline[1:] + prior
    change = np.minimum(np.abs(log_ratio[1:] - log_ratio[:-1]), MAX_LOG_CHANGE)
    counting_variance = event_size / shrunk_baseline * (baseline[1:] / shrunk_baseline)
    roughness[1:] = (change * change / 2 - counting_variance) * observed[1:] * observed[:-1]
