"""Recognition of a holiday that is not in the calendar, from its first hours across the network."""

import numpy as np


def estimate_holiday_weights(
    actual: np.ndarray, baseline: np.ndarray, contrast: np.ndarray, event_size: np.ndarray
) -> np.ndarray:
    """Return the day's similarity to a holiday, from 0 to 1, after each of its rows.

    It is the weighted regression slope, over all areas, of `actual` - `baseline` on `contrast`, which is a
    holiday's deviation from the baseline. These are (rows, areas), and `event_size` is (areas,).
    """
    baseline_sum = 2 * baseline + contrast
    weight = 1 / (
        baseline_sum * (baseline_sum + 32 * event_size) + 1e-30
    )  # 25% rate noise, plus counting noise
    deviation = np.minimum(actual - baseline, 2 * baseline_sum + 3 * event_size)
    numerator, denominator = (
        np.cumsum((weight * contrast * term).sum(axis=1)) for term in (deviation, contrast)
    )
    # The uncertainty has a component that is correlated across areas, and one that more areas reduce.
    effective_area_count = np.cumsum((weight * baseline_sum**2).sum(axis=1)) / np.arange(
        1, len(baseline_sum) + 1
    )
    slope = numerator / (denominator + 0.15 * effective_area_count + 0.3)
    return np.clip((slope - 0.4) / 0.4, 0, 1).astype(np.float32)
