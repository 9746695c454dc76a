"""Forecast curves: the distribution of consecutive slots, and the operations on it that need no model.

A *curve* is a `ForecastDistribution` whose `mean` and `dispersion` have shape (slots, areas), and whose
`event_size` and `resolution` have shape (areas,). `Forecaster.predict_curve` returns one. Those four arrays
are all that has to be stored: intervals, level probabilities and the `ranges` derive from them with NumPy
alone. Three significant digits suffice for `dispersion`.
"""

from typing import Any

import numpy as np

from models.activity.distribution import EPSILON, ForecastDistribution

# The autocorrelation of the rate's forecast error is a sum of exponentials: (share, half-life in slots).
ERROR_COMPONENTS = ((0.28, 1.0), (0.56, 12.0), (0.16, 100.0))
# The correlation between the rate errors of two areas that are summed.
AREA_CORRELATION = 0.4
MAX_NOWCAST_RATIO = 8.0


def compute_error_correlation(lags: np.ndarray) -> np.ndarray:
    """Return the correlation between the rate errors of two slots that are `lags` slots apart."""
    terms = [share * 0.5 ** (np.abs(lags) / half_life) for share, half_life in ERROR_COMPONENTS]
    return np.sum(terms, axis=0).astype(np.float32)


def slice_curve(
    curve: ForecastDistribution, slots: slice = slice(None), areas: np.ndarray | slice = slice(None)
) -> ForecastDistribution:
    """Return the rows `slots` and the columns `areas` of `curve`."""
    return ForecastDistribution(
        curve.mean[slots, areas],
        curve.event_size[areas],
        curve.dispersion[slots, areas],
        curve.resolution[areas],
    )


def sum_areas(curve: ForecastDistribution, weights: Any) -> ForecastDistribution:
    """Return the curve of the weighted sums of `curve`'s areas. Expected values add up exactly.

    `weights` has shape (areas, sums), and is a NumPy array or a SciPy sparse array. Counting noise is
    independent between areas, and rate errors have `AREA_CORRELATION`.
    """
    squared_weights = weights**2

    def sum_columns(values: np.ndarray, matrix: Any) -> np.ndarray:
        return np.asarray(values @ matrix, np.float64)

    mean, area_means = sum_columns(curve.mean, weights), curve.mean.mean(axis=0, dtype=np.float64) + EPSILON
    rate_sigma = curve.mean * np.sqrt(curve.dispersion)
    rate_variance = AREA_CORRELATION * sum_columns(rate_sigma, weights) ** 2
    rate_variance += (1 - AREA_CORRELATION) * sum_columns(rate_sigma**2, squared_weights)
    # A sum's event size and resolution are those of its weighted areas, averaged by their share of its mean.
    event_size, resolution = (
        sum_columns(values * area_means, squared_weights) / (sum_columns(area_means, weights) + EPSILON**2)
        for values in (curve.event_size, curve.resolution)
    )
    return ForecastDistribution(
        mean.astype(np.float32),
        np.maximum(event_size, EPSILON).astype(np.float32),
        np.maximum(rate_variance / (mean**2 + EPSILON**2), 1e-5).astype(np.float32),
        np.maximum(resolution, EPSILON).astype(np.float32),
    )


def apply_nowcast(
    curve: ForecastDistribution, partial_activity: np.ndarray, completeness: np.ndarray
) -> ForecastDistribution:
    """Return `curve` conditioned on the partial counts of its first slots. No model learns from them.

    `partial_activity` (open slots, areas) is what has arrived so far. `completeness` broadcasts to that
    shape, and is the expected share of each slot that has arrived, from 0 to 1. An open slot's new mean is
    its partial count plus the expected remainder. Later slots move by the correlation of their errors, which
    is one Kalman update of the rate for each open slot.
    """
    mean, dispersion = curve.mean.copy(), curve.dispersion.copy()
    partial_activity = partial_activity[: len(mean)]
    shares = np.broadcast_to(completeness[: len(mean)], partial_activity.shape).astype(np.float32)
    shares = np.where(np.isnan(partial_activity), 0, shares)
    partial_activity = np.nan_to_num(partial_activity).astype(np.float32)
    for slot, (partial, share) in enumerate(zip(partial_activity, shares, strict=True)):
        expected = share * mean[slot]
        gain = dispersion[slot] * expected / (curve.event_size + dispersion[slot] * expected)
        ratio = 1 + gain * (partial / (expected + EPSILON) - 1)
        correlation = compute_error_correlation(np.arange(len(mean) - slot))[:, None]
        mean[slot:] *= np.exp(correlation * np.log(ratio.clip(1 / MAX_NOWCAST_RATIO, MAX_NOWCAST_RATIO)))
        reduction = correlation**2 * (gain * dispersion[slot])
        dispersion[slot:] = np.maximum(dispersion[slot:] - reduction, 0.25 * dispersion[slot:])
    open_slots = slice(len(partial_activity))
    mean[open_slots] = partial_activity + (1 - shares) * mean[open_slots]
    return ForecastDistribution(mean, curve.event_size, dispersion, curve.resolution)
