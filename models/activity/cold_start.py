"""Forecasts for areas with no complete day, which on the feed's first day is all of them.

Such a forecast is the network's daily shape (flat, until one is learned) times a scale for the area: a blend
of its exponentially weighted averages and, once observed, yesterday's activity at the target's time of day.
"""

import numpy as np

from models.activity.distribution import EPSILON
from models.activity.local_time import SLOTS_PER_DAY
from models.activity.window_sums import (
    DECAY_KERNELS,
    HALF_LIFE_SLOTS,
    YESTERDAY_KERNELS,
    HorizonSet,
    sum_windows,
)

# The resolution, until a complete day shows whether the activity consists of integer counts.
CONTINUOUS_RESOLUTION = np.array(1e-6, np.float32)


def forecast_cold_start(
    values: np.ndarray, origins: range, horizons: HorizonSet, has_network_shape: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the scale, the event size and the dispersion of forecasts from the rows `origins`.

    `values` (3, rows, areas) holds actual activity, the network's shape and the observed mask.
    `has_network_shape` is false while that shape is flat. The event size has shape (origins, areas), and the
    other results (`horizons`, origins, areas).
    """
    volumes, shapes, coverage = sum_windows(horizons.kernels, values, origins)
    scales, longest = volumes / (shapes + EPSILON), DECAY_KERNELS.stop - 1
    (actual, _, observed), changes = values, np.zeros_like(values[:1])
    changes[0, 1:] = np.diff(actual, axis=0) ** 2 / 2 * observed[1:] * observed[:-1]
    variance = sum_windows(horizons.kernels[longest, None], changes, origins)[0, 0]
    event_size = (variance + 0.1 * scales[longest] ** 2) / (volumes[longest] + EPSILON) + EPSILON

    yesterday_coverage = np.minimum(coverage[YESTERDAY_KERNELS] / 2.5, 1)
    slots = np.minimum(horizons.slots, SLOTS_PER_DAY)[:, None, None].astype(np.float32)
    affinity = np.exp(-0.5 * np.log(HALF_LIFE_SLOTS / np.sqrt(slots[:, 0])) ** 2).astype(np.float32)
    scale = np.tensordot(affinity / affinity.sum(axis=1, keepdims=True), scales[DECAY_KERNELS], 1)
    scale += yesterday_coverage * 0.9 * (1 - 0.5 ** (slots / 3)) * (scales[YESTERDAY_KERNELS] - scale)
    # Where events are rare, the last few slots are uninformative compared with the whole day.
    scale += (scales[longest] - scale) / (1 + (scales[longest] / event_size) ** 2)
    # Without a network shape, the daily seasonality is all error until a full day has been observed.
    seasonality = (0.18 if has_network_shape else 0.9) * np.sin(np.pi * slots / 160) ** 1.2
    return scale, event_size, 0.2 - 0.18 * 0.5 ** (slots / 9) + seasonality * (1 - yesterday_coverage)
