import numpy as np
import pytest

from models.activity.levels import compute_sample_stride, fit_thresholds


def make_column(*values):
    return np.array(values, np.float32)[:, None]


def test_both_thresholds_belong_to_medium_and_a_gap_is_unknown():
    activity = make_column(0, 14.9, 15, 25, 25.1, np.nan)
    assert fit_thresholds((15, 25), activity).classify_activity(activity).ravel().tolist() == [
        0,
        0,
        1,
        1,
        2,
        -1,
    ]


def test_zero_is_low_even_under_a_threshold_of_zero():
    activity = make_column(0, 1, 3)
    assert fit_thresholds((0, 2), activity).classify_activity(activity).ravel().tolist() == [0, 1, 2]


def test_auto_gives_the_papers_level_shares_ignoring_empty_areas():
    activity = np.random.default_rng(0).lognormal(0, 2, (1000, 30)).astype(np.float32)
    levels = fit_thresholds("auto", np.hstack([activity, 0 * activity])).classify_activity(
        np.hstack([activity] * 2)
    )
    assert np.bincount(levels.ravel()) / levels.size == pytest.approx([0.71, 0.18, 0.11], abs=1e-3)


def test_auto_approximates_the_papers_level_shares_with_tied_counts():
    activity = make_column(*[0] * 60, *[1] * 14, *[2] * 16, *[3] * 10)
    assert np.bincount(fit_thresholds("auto", activity).classify_activity(activity).ravel()).tolist() == [
        74,
        16,
        10,
    ]


def test_per_area_thresholds_are_terciles_of_the_known_slots():
    rng = np.random.default_rng(1)
    activity = rng.gamma(2, [1, 10, 100], (200, 3)).astype(np.float32)
    activity[rng.random(activity.shape) < 0.3] = np.nan
    thresholds = fit_thresholds("per-area", activity)
    expected = np.nanquantile(activity, [1 / 3, 2 / 3], axis=0)
    np.testing.assert_allclose([thresholds.low, thresholds.high], expected, rtol=1e-5)


@pytest.mark.parametrize("area_count", [1, 3000, 10_000, 55_000])
def test_sample_stride_is_coprime_with_the_slots_of_a_week(area_count):
    assert np.gcd(compute_sample_stride("auto", 90 * 144, area_count), 7 * 144) == 1
