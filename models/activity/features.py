"""The features of the forecaster's two regressions, and their prior weights.

The mean's features are log ratios, mostly of actual to baseline activity in the last 24 hours. The
dispersion's are variances relative to the squared mean.
"""

from dataclasses import dataclass

import numpy as np

from models.activity.distribution import EPSILON
from models.activity.local_time import HORIZON_SLOTS, SLOTS_PER_DAY
from models.activity.profile import BASELINE_PLANE, DISPERSION_PLANE, RECENT_PLANE, WORKDAY_PLANE
from models.activity.regression import Features, FeatureSpec
from models.activity.window_sums import (
    BLOCK_KERNELS,
    BLOCK_SLOTS,
    DECAY_KERNELS,
    HALF_LIFE_SLOTS,
    YESTERDAY_KERNELS,
    HorizonSet,
    compute_log_ratio,
)

LARGE_DEVIATION = 0.25
# Up to this horizon the naive forecast is the latest activity, and beyond it yesterday's at the same time.
MAX_PERSISTENCE_SLOTS = 18
MAX_NAIVE_RATIO, MAX_PERSISTED_RISE = 50.0, 2.0
# The misfit, for each day behind the profile, at which the naive forecast gets half of its full share.
MISFIT_PER_DAY = 0.05
# The decay kernels that average the roughness: over the last hours, and over the last day.
ROUGHNESS_KERNELS = slice(2, 5, 2)
_BLOCK_WEIGHTS = 0.5 ** (np.arange(BLOCK_KERNELS.stop - BLOCK_KERNELS.start, dtype=np.float32) / 6)
_BLOCK_WEIGHTS /= _BLOCK_WEIGHTS.sum()

_NEARNESS, _HORIZON_DAYS = 0.5 ** (HORIZON_SLOTS / 12), HORIZON_SLOTS / SLOTS_PER_DAY
# A horizon favours the averages whose half-life is closest to it.
_AFFINITY = np.exp(-0.5 * np.log(HALF_LIFE_SLOTS[:, None] / HORIZON_SLOTS) ** 2)
_AVERAGE_WEIGHTS = ((0.42 + 0.53 * _NEARNESS) * _AFFINITY / _AFFINITY.sum(axis=0)).astype(np.float32)

# Both tables follow the order of `build_features`.
MEAN_FEATURES = (
    *(FeatureSpec(weights, 2) for weights in _AVERAGE_WEIGHTS),  # the deviation, averaged by each half-life
    FeatureSpec(-0.2 * _NEARNESS * (HORIZON_SLOTS > 1), 2),  # a spike in the last slot
    FeatureSpec(0.1 * _NEARNESS, 2),  # a large drop, which lasts longer than a surge
    FeatureSpec(-0.5 * _NEARNESS, 2),  # the last slot's deviation, as far as it is likely to be noise
    FeatureSpec(-0.4 * _NEARNESS, 2),  # the other workdays at the origin, which the averages include
    FeatureSpec(-0.3 * _NEARNESS, 2),  # and the recent days there
    FeatureSpec(0.4, np.inf),  # the other workdays at the target
    FeatureSpec(0.3, 10),  # and the recent days there
    FeatureSpec(0.15 * (1 - _NEARNESS), 2),  # a large drop at the target's time yesterday, if it lasts
    FeatureSpec(0.5, np.inf),  # the deviation there, times the weight that it will have in the profile
    FeatureSpec(
        0.4 * _NEARNESS**0.5, 0.5
    ),  # the profile's change up to the target, as far as it is too steep
    FeatureSpec(0.5, 1),  # the naive forecast, as far as the profile has fitted badly
    FeatureSpec(0.6, 1),  # and as far as deviations have recurred from day to day
)
DISPERSION_FEATURES = (
    FeatureSpec(0.1 + 0.3 * _NEARNESS, 2, 0),  # the roughness of the last hours
    FeatureSpec(0.3, np.inf, 0),  # and of the last day
    # The profile's misfit in the last day. Calm weeks understate what a large one implies, hence the floor.
    FeatureSpec(0.4 * (1 - _NEARNESS), 4, 0.8 * _HORIZON_DAYS),
    FeatureSpec(0.05, 1, 0),  # a surge
    FeatureSpec(1.2 - _NEARNESS, np.inf, 0),  # a constant
    FeatureSpec(0.5 - 0.4 * _NEARNESS, np.inf, 0),  # the profile's usual errors at the target's time of day
    FeatureSpec(0.3 * _HORIZON_DAYS**0.6, np.inf, 0),  # few days behind the profile
)


@dataclass(frozen=True)
class FeatureInputs:
    """What the features are computed from. The last two axes of an array are origins and areas."""

    sums: np.ndarray  # of actual activity, the baseline and the observed mask, by `HorizonSet.kernels`
    roughness_sums: np.ndarray  # by `ROUGHNESS_KERNELS`
    profile: np.ndarray  # by plane, at the origin and then at each target
    day_counts: np.ndarray  # the days behind each target's profile
    is_unlearned: np.ndarray  # whether the target's time of day, today, is yet to enter the target's profile
    event_size: np.ndarray
    ratio_prior: np.ndarray
    persistence: np.ndarray


def build_features(inputs: FeatureInputs, horizons: HorizonSet) -> tuple[Features, Features]:
    """Return the `MEAN_FEATURES` and the `DISPERSION_FEATURES` of `inputs` at `horizons`."""
    (actual, baseline, observed), prior = inputs.sums, inputs.ratio_prior
    at_origin, at_target, day_counts = inputs.profile[:, 0], inputs.profile[:, 1:], inputs.day_counts
    averages = compute_log_ratio(actual[DECAY_KERNELS], baseline[DECAY_KERNELS], prior)
    yesterday = compute_log_ratio(actual[YESTERDAY_KERNELS], baseline[YESTERDAY_KERNELS], 4 * prior)
    misfit, capped_misfit, excess_amplitude = _measure_misfit(inputs.sums[:, BLOCK_KERNELS], prior)
    roughness = np.maximum(inputs.roughness_sums / (observed[ROUGHNESS_KERNELS] + EPSILON), 0)
    noise = roughness[1] + inputs.event_size / (baseline[2] / (observed[2] + EPSILON) + prior)

    target_baseline = at_target[BASELINE_PLANE]
    is_far = horizons.slots > MAX_PERSISTENCE_SLOTS
    naive_rows = np.where(is_far, YESTERDAY_KERNELS.start + np.arange(len(is_far)), 0)
    naive_weight = observed[naive_rows]
    # Persistence in log space would cancel a steep rise from a quiet night, so it sees only part of the rise.
    max_baseline = MAX_PERSISTED_RISE * (at_origin[BASELINE_PLANE] + prior)
    reference = np.where(is_far[:, None, None], target_baseline, np.minimum(target_baseline, max_baseline))
    naive = compute_log_ratio(
        actual[naive_rows] / (naive_weight + EPSILON), reference, prior, MAX_NAIVE_RATIO
    )
    # The naive forecast replaces the averages' adjustment, so the features are its excess over that.
    adjustment = np.dot(horizons.basis @ _AVERAGE_WEIGHTS.T, averages.reshape(len(averages), -1))
    adjustment = adjustment.reshape(naive.shape)
    naive = (naive - adjustment) * (naive_weight > 0.01)
    # Once the profile rests on several days, a misfit is seldom yesterday's shape again. It is an incident,
    # which matters only if the last hours still show it.
    incident_share = is_far[:, None, None] * day_counts / (day_counts + 2)
    fallback = naive + incident_share * (averages[2] - adjustment - naive)

    mean_features = Features(
        np.array(
            [
                *averages,
                np.maximum(averages[0] - averages[1], 0),
                np.minimum(averages[1] + LARGE_DEVIATION, 0),
                (noise / (noise + misfit + 1e-4) - 0.6) * (averages[0] - averages[2]),
                at_origin[WORKDAY_PLANE],
                at_origin[RECENT_PLANE],
            ]
        ),
        [
            at_target[WORKDAY_PLANE],
            at_target[RECENT_PLANE],
            np.minimum(np.maximum(yesterday, averages[2]) + LARGE_DEVIATION, 0),
            yesterday * inputs.is_unlearned / (1 + day_counts),
            excess_amplitude * compute_log_ratio(at_origin[BASELINE_PLANE], target_baseline, prior),
            fallback * (misfit / (misfit + MISFIT_PER_DAY * (0.5 + day_counts))),
            naive * (inputs.persistence * is_far[:, None, None]),
        ],
    )
    surge = np.maximum(averages[1] - averages[3], 0) ** 2
    return mean_features, Features(
        np.array([*roughness, capped_misfit, surge, np.full_like(surge, 0.002)]),
        [at_target[DISPERSION_PLANE], 0.25 / (1 + day_counts) ** 2],
    )


def _measure_misfit(block_sums: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compare the last day with the profile, from `block_sums` (channels, blocks, origins, areas).

    Return the mean squared log ratio, the same with surges capped, and the share by which the profile's
    daily amplitude was too large. Each has shape (origins, areas).
    """
    actual, baseline, observed = block_sums
    log_ratio = compute_log_ratio(actual, baseline, 8 * prior)
    weights = observed * (_BLOCK_WEIGHTS / BLOCK_SLOTS)[:, None, None]
    shape = np.log(baseline / (observed + EPSILON) + prior)
    shape -= (weights * shape).sum(axis=0) / (weights.sum(axis=0) + EPSILON)
    capped = np.minimum(log_ratio, 2 * LARGE_DEVIATION)
    misfit, capped_misfit, covariance, variance = (
        np.einsum("boa,boa,boa->oa", weights, *pair)
        for pair in ((log_ratio, log_ratio), (capped, capped), (shape, log_ratio), (shape, shape))
    )
    return misfit, capped_misfit, (-covariance / (variance + 0.05)).clip(-0.5, 1)
