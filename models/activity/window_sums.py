"""Weighted sums of the 24 hours that end at a forecast's origin, and the ratios between such sums.

A sum never includes a slot after its origin, so later data cannot leak into a forecast. A gap adds to no sum.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from models.activity.local_time import HORIZON_SLOTS, SLOTS_PER_DAY

WINDOW_SLOTS = SLOTS_PER_DAY
HALF_LIFE_SLOTS = np.array([0.3, 2, 8, 32, 128])
BLOCK_SLOTS = 12
YESTERDAY_WIDTH_SLOTS = 5
# The rows of `HorizonSet.kernels`.
DECAY_KERNELS = slice(len(HALF_LIFE_SLOTS))
BLOCK_KERNELS = slice(DECAY_KERNELS.stop, DECAY_KERNELS.stop + WINDOW_SLOTS // BLOCK_SLOTS)
YESTERDAY_KERNELS = slice(BLOCK_KERNELS.stop, None)
# A ratio beyond this is an outage or a surge, and carries no further information about later slots.
MAX_RATIO = 8.0


@dataclass(frozen=True, eq=False)
class HorizonSet:
    """The constants of the horizons `slots`.

    `basis` (horizons, 9) interpolates values at `HORIZON_SLOTS` to them. `kernels` (kernels, window) weights
    the window by each half-life, then by each block from the newest, then around each target's time of day.
    """

    slots: np.ndarray
    basis: np.ndarray
    kernels: np.ndarray


@lru_cache(maxsize=32)
def build_horizon_set(horizons: tuple[int, ...]) -> HorizonSet:
    """Return the `HorizonSet` of `horizons`, in slots."""
    slots, ages = np.array(horizons), np.arange(WINDOW_SLOTS)[::-1]
    kernels = np.vstack(
        [
            0.5 ** (ages / HALF_LIFE_SLOTS[:, None]),
            ages // BLOCK_SLOTS == np.arange(WINDOW_SLOTS // BLOCK_SLOTS)[:, None],
            1 - np.abs(ages - (-slots % SLOTS_PER_DAY)[:, None]) / YESTERDAY_WIDTH_SLOTS,
        ]
    )
    # Subnormal products would slow the matrix multiplications.
    kernels[kernels < 1e-6] = 0
    basis = build_interpolation_matrix(np.log(slots), np.log(HORIZON_SLOTS))
    return HorizonSet(slots, basis, kernels.astype(np.float32))


def build_interpolation_matrix(points: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return linear interpolation weights of shape (`points`, `knots`), constant beyond the last knot."""
    return np.stack([np.interp(points, knots, unit) for unit in np.eye(len(knots))], axis=1, dtype=np.float32)


FIXED_HORIZONS = build_horizon_set(tuple(HORIZON_SLOTS.tolist()))


def sum_windows(kernels: np.ndarray, values: np.ndarray, origins: range) -> np.ndarray:
    """Apply `kernels` (kernels, window) to the rows of `values` (channels, rows, areas) up to each origin.

    `origins` are rows with a whole window before them. Return (channels, kernels, origins, areas).
    """
    rows = values[:, origins[0] + 1 - WINDOW_SLOTS : origins[-1] + 1]
    channel_stride, row_stride, area_stride = rows.strides
    windows = as_strided(
        rows,
        (len(rows), len(origins), WINDOW_SLOTS, rows.shape[2]),
        (channel_stride, origins.step * row_stride, row_stride, area_stride),
    )
    sums = np.empty((len(rows), len(kernels), len(origins), rows.shape[2]), np.result_type(kernels, rows))
    np.matmul(kernels, windows, out=sums.swapaxes(1, 2))
    return sums


def compute_log_ratio(
    actual: np.ndarray, baseline: np.ndarray, prior: np.ndarray, max_ratio: float = MAX_RATIO
) -> np.ndarray:
    """Return the log of `actual` / `baseline`, shrunk by adding `prior` to both, within `max_ratio`."""
    ratio = (actual + prior) / (baseline + prior)
    return np.log(ratio.clip(1 / max_ratio, max_ratio, out=ratio), out=ratio)
