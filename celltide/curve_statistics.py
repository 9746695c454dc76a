"""What stored forecast distributions imply: intervals, levels, a range's total and peak, and scores.

Writers and readers share it, so a slot has the same figures whichever hash it is read from.
"""

from itertools import groupby
from typing import TYPE_CHECKING, cast

import numpy as np

from celltide.answers import ForecastScore, PastForecast
from celltide.layout.curves import DISTRIBUTION_FIELDS, LOWER_STEP, PROBABILITY_SCALE, StoredCurves
from celltide.shadowing import require_unshadowed

require_unshadowed("models")

from models.activity import ranges  # noqa: E402
from models.activity.curve import sum_areas  # noqa: E402
from models.activity.distribution import ForecastDistribution  # noqa: E402
from models.activity.levels import LevelThresholds  # noqa: E402
from models.activity.local_time import HORIZON_SLOTS  # noqa: E402

if TYPE_CHECKING:
    from scipy import sparse

HORIZON_SLOT_COUNTS: list[int] = HORIZON_SLOTS.tolist()
DISPERSION_RANGE = (1e-5, 6e4)  # what float16 can hold


def build_distribution(curves: StoredCurves) -> ForecastDistribution:
    """Return the distribution of `curves`, whose mean has shape (slots, areas)."""
    return ForecastDistribution(
        curves.slots["expected"].copy("K"),
        curves.areas["event_size"].copy(),
        curves.slots["dispersion"].astype(np.float32),
        curves.areas["resolution"].copy(),
    )


def pack_rows(curve: ForecastDistribution) -> np.ndarray:
    """Return the `DISTRIBUTION_FIELDS` of `curve`, with shape (slots, areas)."""
    rows = np.empty_like(curve.mean, DISTRIBUTION_FIELDS)
    rows["expected"] = curve.mean
    rows["dispersion"] = curve.dispersion.clip(*DISPERSION_RANGE).astype(np.float16)
    return rows


def sum_rows(rows: np.ndarray, weights: sparse.csr_array) -> np.ndarray:
    """Return the sums of the `DISTRIBUTION_FIELDS` `rows` (slots, series) by `weights` (series, areas)."""
    if not weights.nnz:
        return pack_rows(ForecastDistribution(*np.zeros((4, len(rows), weights.shape[1]), np.float32)))
    ones = np.ones(rows.shape[1], np.float32)
    curve = ForecastDistribution(
        rows["expected"].copy("F"), ones, rows["dispersion"].astype(np.float32, "F"), ones
    )
    return pack_rows(sum_curve(curve, weights))


def sum_curve(curve: ForecastDistribution, weights: sparse.csr_array) -> ForecastDistribution:
    """Return `sum_areas` of `curve` by `weights`, with no arithmetic if each area is one series or none."""
    rows, columns = weights.tocoo().coords
    if (weights.data != 1).any() or np.bincount(columns).max(initial=0) > 1:
        return sum_areas(curve, weights)
    if weights.shape == (len(rows), len(rows)) and (rows == columns).all():
        return curve
    indices = np.full(weights.shape[1], -1)
    indices[columns] = rows
    mean, event_size, dispersion, resolution = (
        values[..., indices] for values in (curve.mean, curve.event_size, curve.dispersion, curve.resolution)
    )
    mean[:, indices < 0] = 0
    return ForecastDistribution(mean, event_size, dispersion, resolution)


def compute_divisors(expected: np.ndarray) -> np.ndarray:
    """Return the factor (areas,) that gives each area's largest `expected` (slots, areas) six digits.

    Dividing an integer by it gives a short decimal, so below 1 it is a power of two.

    >>> compute_divisors(np.array([[42.0, 3e6]])).tolist()
    [10000.0, 0.25]
    """
    factor = 1e6 / np.maximum(expected.max(axis=0), 1e-3)
    return np.where(factor >= 1, 10 ** np.floor(np.log10(factor)), 2 ** np.floor(np.log2(factor)))


def compute_scaled_columns(curves: StoredCurves) -> dict[str, np.ndarray]:
    """Return each of the layout's `ROW_FIELDS` for `curves`, in their stored scale, as (slots, areas)."""
    distribution, divisor = build_distribution(curves), curves.areas["divisor"].copy()
    if "p_low" in (curves.slots.dtype.names or ()):
        p_low, p_high = curves.slots["p_low"].astype(np.float32), curves.slots["p_high"].astype(np.float32)
    else:
        thresholds = LevelThresholds(curves.areas["low"], curves.areas["high"])
        p_low, p_high = np.rint(distribution.compute_level_probabilities(thresholds)[::2] * PROBABILITY_SCALE)
    lower, upper = distribution.compute_interval()
    return {
        "expected": np.rint(distribution.mean * divisor),
        "lower": np.minimum(np.floor(np.rint(lower * divisor) / LOWER_STEP), np.iinfo(np.uint16).max),
        "dispersion": curves.slots["dispersion"],
        "upper": np.rint(upper * divisor),
        "p_low": p_low,
        "p_high": np.minimum(p_high, PROBABILITY_SCALE - p_low),
    }


def compute_columns(curves: StoredCurves) -> dict[str, np.ndarray]:
    """Return the `level` index, probabilities, `expected`, `lower` and `upper`, as (slots, areas)."""
    scaled = compute_scaled_columns(curves)
    shares = np.stack(
        [scaled["p_low"], PROBABILITY_SCALE - scaled["p_low"] - scaled["p_high"], scaled["p_high"]]
    )
    divisor = curves.areas["divisor"].astype(float)
    return {
        "level": shares.argmax(axis=0),
        **dict(zip(("p_low", "p_medium", "p_high"), shares.astype(float) / PROBABILITY_SCALE, strict=True)),
        "expected": scaled["expected"] / divisor,
        "lower": scaled["lower"] * LOWER_STEP / divisor,
        "upper": scaled["upper"] / divisor,
    }


def compute_slot_exceedance(curves: StoredCurves) -> np.ndarray:
    """Return the probability that each slot of `curves` exceeds its area's capacity, or NaN without one."""
    return build_distribution(curves).compute_exceedance(curves.areas["capacity"]).astype(float).round(4)


def compute_range_exceedance(curves: StoredCurves) -> np.ndarray:
    """Return the probability (areas,) that any slot of `curves` exceeds its area's capacity."""
    probabilities = ranges.compute_peak_exceedance(build_distribution(curves), curves.areas["capacity"])
    return probabilities.astype(float).round(4)


def estimate_total_and_peak(curves: StoredCurves) -> tuple[ranges.RangeEstimate, ranges.RangeEstimate]:
    """Return the sum and the maximum over the slots of `curves`, each with its 80% interval."""
    distribution = build_distribution(curves)
    return ranges.estimate_total(distribution), ranges.estimate_peak(distribution)


def classify_values(values: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Return the level index of `values` (..., areas) by the thresholds in `areas`, and -1 for NaN."""
    return LevelThresholds(areas["low"], areas["high"]).classify_activity(values)


def compute_scores(
    expected: np.ndarray, lower: np.ndarray, upper: np.ndarray, actual: np.ndarray
) -> dict[str, np.ndarray]:
    """Score forecasts of shape (forecasts, areas), skipping those where `expected` or `actual` is NaN.

    Return arrays of shape (areas,): `forecast_count`, `mean_absolute_error`, `relative_error` (that over the
    mean of `actual`), `bias` (the mean of `expected` less `actual`), and the share of `actual` between
    `lower` and `upper` as `coverage`. A score is NaN where it is undefined.
    """
    is_scored = ~np.isnan(expected - actual)
    count, error = is_scored.sum(axis=0), np.where(is_scored, expected - actual, 0).astype(float)
    total = np.where(is_scored, actual, 0).sum(axis=0, dtype=float)
    # Bounds are stored to six digits, and a count that equals its bound is covered.
    is_covered = is_scored & (actual >= lower * (1 - 1e-4)) & (actual <= upper * (1 + 1e-4))
    divisor = np.where(count > 0, count, np.nan)
    return {
        "forecast_count": count,
        "mean_absolute_error": np.abs(error).sum(axis=0) / divisor,
        "relative_error": np.abs(error).sum(axis=0) / np.where(total > 0, total, np.nan),
        "bias": error.sum(axis=0) / divisor,
        "coverage": is_covered.sum(axis=0) / divisor,
    }


def score_forecasts(forecasts: list[PastForecast]) -> list[ForecastScore]:
    """Return `compute_scores` for each lead in one area's `forecasts`, which are sorted by lead."""
    results = []
    for lead_minutes, group in groupby(forecasts, lambda forecast: forecast["lead_minutes"]):
        rows = [(row["expected"], row["lower"], row["upper"], row["actual"]) for row in group]
        scores = {
            name: values.item()
            for name, values in compute_scores(*np.array(rows, float).T[..., None]).items()
        }
        rounded_scores = {name: round(score, 4) if score == score else None for name, score in scores.items()}
        results.append(cast(ForecastScore, {"lead_minutes": lead_minutes, **rounded_scores}))
    return results
