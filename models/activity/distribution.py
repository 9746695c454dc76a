"""The predictive distribution of a slot's activity: a skewed negative binomial in the area's own units.

With mean m, the variance is `event_size * m + dispersion * m**2`. The first term is the counting noise of
events of size `event_size`; it dominates in quiet areas, where zero is likely. The second is uncertainty in
the rate, and dominates in busy areas. `resolution` is the smallest observed change: 1 for counts, about 0 for
continuous measurements. It determines on which side of a threshold an integer count falls.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from models.activity.levels import LevelThresholds

EPSILON, TINY, MIN_LOG_ARGUMENT = np.float32(1e-12), np.float32(1e-30), np.float32(1e-6)
MAX_EXPONENT = 60  # beyond it, float32 would overflow or be slowed by subnormal numbers
# In steps of the resolution, so that rounding cannot move a count across a threshold equal to it.
STEP_TOLERANCE = 1e-3
Z_80 = 1.2816
# A logistic curve that agrees with the normal at the 80% points; its heavier tails suit real traffic.
LOGISTIC_SLOPE = float(np.log(9) / Z_80)
# Real traffic has more brief surges than a gamma distribution, so a deviate z counts as z + skew * z**2.
RATE_SKEW = 0.1


@dataclass(frozen=True)
class ForecastDistribution:
    """Arrays that broadcast together, with areas on the last axis."""

    mean: np.ndarray
    event_size: np.ndarray
    dispersion: np.ndarray
    resolution: np.ndarray

    @cached_property
    def variance(self) -> np.ndarray:
        return self.mean * (self.event_size + self.dispersion * self.mean)

    def select_last_origin(self) -> ForecastDistribution:
        """Return the forecasts from the last origin, reducing (horizons, origins, areas) to (horizons,
        areas).
        """
        return ForecastDistribution(
            self.mean[:, -1], self.event_size[-1], self.dispersion[:, -1], self.resolution
        )

    def compute_zero_probability(self) -> np.ndarray:
        """Return P(activity = 0), shaped like `mean`."""
        return self._zero_probability

    def compute_z_score(self, event_counts: np.ndarray) -> np.ndarray:
        """Return the normal deviate of P(at most `event_counts` events), by Paulson's approximation."""
        ratio = _compute_cube_root((event_counts + 1) * self.event_size) * self._inverse_mean_root
        count_term, dispersion_term = 1 / (9 * (event_counts + 1)), self.dispersion * (1 / 9)
        return ((1 - count_term) * ratio + (dispersion_term - 1)) / np.sqrt(
            count_term * ratio**2 + dispersion_term
        )

    def compute_cdf(self, steps: np.ndarray) -> np.ndarray:
        """Return P(activity <= `steps` * resolution), for integer `steps`."""
        event_counts = np.maximum((steps + 0.5) * self.resolution / self.event_size - 0.5, 0)
        skewed_z = self.compute_z_score(event_counts)
        half_z = skewed_z / (1 + np.sqrt(np.maximum(1 + 4 * self._skew * skewed_z, 0)))
        exponent = np.minimum(-2 * LOGISTIC_SLOPE * half_z, MAX_EXPONENT)
        approximation = 1 / (1 + np.exp(exponent))
        zero_probability = self.compute_zero_probability()
        # The approximation is poorest at zero, which has an exact form.
        return zero_probability + np.minimum(event_counts, 1) * np.maximum(
            approximation - zero_probability, 0
        )

    def compute_level_probabilities(self, thresholds: LevelThresholds) -> np.ndarray:
        """Return P(low), P(medium) and P(high) under `thresholds`, on a new first axis."""
        low = self.compute_cdf(np.maximum(np.ceil(thresholds.low / self.resolution - STEP_TOLERANCE) - 1, 0))
        not_high = np.maximum(
            low, self.compute_cdf(np.floor(thresholds.high / self.resolution + STEP_TOLERANCE))
        )
        return np.stack([low, not_high - low, 1 - not_high])

    def compute_exceedance(self, capacity: np.ndarray) -> np.ndarray:
        """Return P(activity > `capacity`), shaped like `mean`. `capacity` has shape (areas,)."""
        return 1 - self.compute_cdf(np.floor(capacity / self.resolution + STEP_TOLERANCE))

    def compute_quantile(self, z: np.ndarray | float) -> np.ndarray:
        """Return the quantile at the normal deviate `z`, by Wilson and Hilferty's approximation."""
        centre, scale = self._cube_root_moments
        root = centre + (z + self._skew * (z * z)) * scale
        # Integer counts are less skewed than this gamma distribution: subtract Cornish and Fisher's term.
        steps = root * root * root * (self.mean / self.resolution) - (z * z - 1) / 6
        steps = np.maximum(np.rint(steps), 1)
        return steps * self.resolution * (z > self._zero_z_score)

    def compute_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds of the central 80% interval. With small integer counts it covers more."""
        return self.compute_quantile(-Z_80), self.compute_quantile(Z_80)

    @cached_property
    def _skew(self) -> np.ndarray:
        """`RATE_SKEW`, times the share of the variance that is not the Poisson noise of integer counts."""
        poisson_share = self.resolution / (self.event_size + self.dispersion * self.mean)
        return RATE_SKEW - RATE_SKEW * np.minimum(poisson_share, 1)

    @cached_property
    def _cube_root_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of the cube root of activity over its mean."""
        variance = np.minimum(self.event_size / (self.mean + EPSILON) + self.dispersion, 9) * (1 / 9)
        return 1 - variance, np.sqrt(variance)

    @cached_property
    def _inverse_mean_root(self) -> np.ndarray:
        return 1 / _compute_cube_root(self.mean + EPSILON)

    @cached_property
    def _zero_probability(self) -> np.ndarray:
        # Scaling the logarithm by the rounding of `base` makes it `log1p`, which has no AVX2 loop in NumPy.
        rate = self.mean / self.event_size
        base = 1 + np.maximum(self.dispersion * rate, MIN_LOG_ARGUMENT)
        return np.exp(np.maximum(rate * np.log(base) / (1 - base), -MAX_EXPONENT))

    @cached_property
    def _zero_z_score(self) -> np.ndarray:
        """The normal deviate of P(activity = 0), by Tukey's lambda approximation."""
        lower, upper = (
            np.exp(0.14 * np.log(probability + TINY))
            for probability in (self._zero_probability, 1 - self._zero_probability)
        )
        return np.float32(4.923) * (lower - upper)


def _compute_cube_root(values: np.ndarray) -> np.ndarray:
    """NumPy vectorises `exp` and `log` with AVX2, but not `cbrt`, `tanh` or `power`."""
    return np.exp(np.log(values + TINY) * (1 / 3))
