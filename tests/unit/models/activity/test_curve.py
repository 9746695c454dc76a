import numpy as np
import pytest
from scipy import sparse, stats

from models.activity.curve import apply_nowcast, compute_error_correlation, slice_curve, sum_areas
from models.activity.distribution import LOGISTIC_SLOPE, RATE_SKEW, ForecastDistribution
from models.activity.forecaster import Forecaster
from models.activity.levels import fit_thresholds
from models.activity.local_time import HORIZON_SLOTS, SLOTS_PER_DAY, SLOTS_PER_WEEK
from models.activity.ranges import compute_peak_exceedance, estimate_peak, estimate_total
from models.activity.special_days import KnownEvent, SpecialDays
from models.activity.tracker import LevelTracker
from tests.support.activity_traffic import MONDAY_SLOT, compute_office_rates, make_slots, sample_counts

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SIZES = np.geomspace(50, 400, 6)


def make_week_slots(local_slots):
    return local_slots[-1] + 1 + np.arange(SLOTS_PER_WEEK)


def make_flat_curve(means, slot_count, dispersion=0.05):
    mean, ones = np.tile(np.float32(means), (slot_count, 1)), np.ones(len(means), np.float32)
    return ForecastDistribution(mean, ones, np.full_like(mean, dispersion), ones)


@pytest.mark.parametrize("days", [0.3, 1.5, 15.4])
def test_the_curve_agrees_with_the_fixed_horizons(days):
    local_slots = make_slots(days)
    activity, future = (
        sample_counts(compute_office_rates(local_slots, [0, 0.1, 80])),
        make_week_slots(local_slots),
    )
    model = Forecaster(3).fit(activity, local_slots)
    curve, fixed = model.predict_curve(future), model.predict(future).select_last_origin()
    np.testing.assert_allclose(curve.mean[HORIZON_SLOTS - 1], fixed.mean, rtol=1e-4)
    np.testing.assert_allclose(curve.dispersion[HORIZON_SLOTS - 1], fixed.dispersion, rtol=1e-4)
    np.testing.assert_allclose(model.predict_curve(future[:30]).mean, curve.mean[:30], rtol=1e-4)
    assert np.isfinite(curve.compute_interval()).all()


def test_the_chains_curve_agrees_with_its_fixed_horizons():
    local_slots = make_slots(3)
    activity = sample_counts(compute_office_rates(local_slots, SIZES))
    models = LevelTracker(fit_thresholds("per-area", activity), (5, 6), True).fit(activity, local_slots)
    slots = np.r_[local_slots[-1], make_week_slots(local_slots)]
    fixed = models.chain.predict_proba(models.chain.current_levels[None], slots)[:, :, 0]
    np.testing.assert_allclose(models.predict_chain_curve(slots)[:, HORIZON_SLOTS - 1], fixed, atol=1e-6)


def test_the_curve_follows_the_true_rate_for_a_week():
    local_slots = make_slots(22.4)
    model = Forecaster(6).fit(sample_counts(compute_office_rates(local_slots, SIZES)), local_slots)
    future = make_week_slots(local_slots)
    assert np.abs(model.predict_curve(future).mean / compute_office_rates(future, SIZES) - 1).mean() < 0.05


@pytest.mark.parametrize("mean", [0.3, 5, 500])
def test_a_ranges_total_and_peak_match_a_simulation(mean):
    curve, rng, slots = make_flat_curve([mean], 36), np.random.default_rng(1), np.arange(36)
    errors = rng.multivariate_normal(np.zeros(36), compute_error_correlation(slots[:, None] - slots), 4000)
    errors = stats.logistic.ppf(stats.norm.cdf(errors)) / LOGISTIC_SLOPE
    errors += RATE_SKEW * errors**2
    counts = rng.poisson(mean * (1 - 0.05 / 9 + np.sqrt(0.05 / 9) * errors) ** 3)
    for estimate, values in ((estimate_total(curve), counts.sum(1)), (estimate_peak(curve), counts.max(1))):
        assert estimate.expected[0] == pytest.approx(values.mean(), rel=0.06, abs=0.5)
        expected_interval = np.quantile(values, [0.1, 0.9])
        assert np.r_[estimate.lower, estimate.upper] == pytest.approx(expected_interval, rel=0.06, abs=1)
    capacity = np.quantile(counts.max(1), [0.7])
    assert compute_peak_exceedance(curve, capacity)[0] == pytest.approx(
        (counts.max(1) > capacity).mean(), abs=0.1
    )


def test_exceedance_ranks_unlikely_areas_and_is_nan_without_a_capacity():
    probability = compute_peak_exceedance(
        make_flat_curve([10, 20, 300, 20], 12), np.array([90, 90, 90, np.nan])
    )
    assert 0 <= probability[0] < probability[1] < 0.01 and probability[2] > 0.99 and np.isnan(probability[3])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_summed_areas_add_up_and_are_relatively_less_uncertain(convert):
    curve = make_flat_curve([10, 30, 0], 4)
    summed = sum_areas(curve, convert(np.array([[1.0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0]])))
    assert summed.mean[0].tolist() == [40, 10, 0, 0]
    assert summed.dispersion[0, 0] < 0.05 and summed.dispersion[0, 1] == pytest.approx(0.05)
    lower, upper = summed.compute_interval()
    assert (lower[0, 1], upper[0, 1]) == tuple(bound[0, 0] for bound in curve.compute_interval())
    assert upper[0, 2:].tolist() == [0, 0]


def test_a_nowcast_moves_near_slots_most_and_in_proportion_to_its_completeness():
    curve = make_flat_curve([100] * 4, 144)
    moved = apply_nowcast(curve, np.array([[0, 20, 100, 50]]), np.array([[0, 0.1, 0.5, 0.5]])).mean
    assert moved[:, [0, 3]] == pytest.approx(100)
    assert 100 < moved[1, 1] < moved[1, 2] < 200 and 100 < moved[-1, 2] < moved[1, 2]
    assert apply_nowcast(curve, np.full((1, 4), 7), np.ones((1, 1))).mean[0].tolist() == [7] * 4
    assert (curve.mean == 100).all()


def test_a_holiday_is_foreseen_and_not_learned():
    local_slots, holidays = make_slots(24), [16, 23]
    rates = compute_office_rates(local_slots, SIZES)
    by_day = rates.reshape(24, SLOTS_PER_DAY, -1)
    by_day[holidays] = by_day[6]
    special_days = SpecialDays(frozenset(MONDAY_SLOT // SLOTS_PER_DAY + day for day in holidays))
    stop = 17 * SLOTS_PER_DAY + 1
    model = Forecaster(6, special_days=special_days).fit(sample_counts(rates[:stop]), local_slots[:stop])
    assert np.abs(model.predict_curve(local_slots[stop:]).mean / rates[stop:] - 1).mean() < 0.06


def test_an_event_is_uncertain_at_first_then_foreseen_and_never_enters_the_profile():
    local_slots = make_slots(25)
    starts = [day * SLOTS_PER_DAY + 114 for day in (9, 16, 22)]
    rates = compute_office_rates(local_slots, SIZES)
    for start in starts:
        rates[start : start + 18, 2] *= 5
    events = tuple(KnownEvent("match", MONDAY_SLOT + s, MONDAY_SLOT + s + 18, np.array([2])) for s in starts)
    activity, model = sample_counts(rates), Forecaster(6, special_days=SpecialDays(events=events))

    def predict_from(stop):
        return model.fit(activity[:stop], local_slots[:stop]).predict_curve(
            local_slots[stop:][:SLOTS_PER_WEEK]
        )

    first = slice_curve(predict_from(starts[0]), slice(18))
    assert (first.compute_interval()[1][:, 2] > 2 * first.mean[:, 2]).all()
    ongoing = predict_from(starts[0] + 3).mean[:15, 2]
    assert ongoing == pytest.approx(rates[starts[0] + 3 : starts[0] + 18, 2], rel=0.3)
    # This week has the event on another weekday than the two before.
    ratio = predict_from(18 * SLOTS_PER_DAY).mean[:, 2] / rates[18 * SLOTS_PER_DAY :, 2]
    assert ratio == pytest.approx(1, abs=0.35)


def test_a_lasting_change_of_shape_is_followed_within_days():
    local_slots = make_slots(25)
    rates = compute_office_rates(local_slots, SIZES)
    rates[20 * SLOTS_PER_DAY :] = 0.1 * SIZES
    stop = 24 * SLOTS_PER_DAY
    curve = (
        Forecaster(6).fit(sample_counts(rates[:stop]), local_slots[:stop]).predict_curve(local_slots[stop:])
    )
    # The profile alone is up to ten times too high.
    assert np.abs(curve.mean / rates[stop:] - 1).mean() < 0.35


def test_heavy_tailed_bytes_get_unbiased_totals_and_calibrated_intervals():
    local_slots, rng = make_slots(22), np.random.default_rng(0)
    counts = rng.poisson(compute_office_rates(local_slots, [40] * 20))
    session_slots = np.repeat(np.arange(counts.size), counts.ravel())
    volumes = np.bincount(session_slots, rng.lognormal(14, 1.5, counts.sum()).round(), counts.size)
    volumes, stop = volumes.reshape(counts.shape).astype(np.float32), 21 * SLOTS_PER_DAY
    curve = Forecaster(20).fit(volumes[:stop], local_slots[:stop]).predict_curve(local_slots[stop:])
    lower, upper = curve.compute_interval()
    assert np.mean((lower <= volumes[stop:]) & (volumes[stop:] <= upper)) == pytest.approx(0.8, abs=0.07)
    assert curve.mean.sum() / volumes[stop:].sum() == pytest.approx(1, abs=0.1)
