import numpy as np
import polars as pl
import pytest
from scipy import stats

from models.activity.alerts import OUTAGE, SURGE, SURGE_RATIO
from models.activity.distribution import Z_80, ForecastDistribution
from models.activity.forecaster import Forecaster
from models.activity.levels import LevelThresholds, fit_thresholds
from models.activity.local_time import HORIZON_SLOTS, SLOTS_PER_DAY
from tests.support.activity_traffic import (
    MONDAY_SLOT,
    compute_office_rates,
    make_next_day_slots,
    make_slots,
    sample_counts,
    score_backtest,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SIZES = np.geomspace(20, 400, 8)


def fit_forecaster(activity, local_slots, **options):
    return Forecaster(activity.shape[1], **options).fit(activity, local_slots)


def compute_forecast_ratio(model, local_slots, sizes=SIZES, future_local_slots=None, **options):
    """Forecast over true rate, by horizon and area."""
    future_local_slots = (
        make_next_day_slots(local_slots) if future_local_slots is None else future_local_slots
    )
    return model.predict(future_local_slots).mean[:, 0] / compute_office_rates(
        future_local_slots[HORIZON_SLOTS - 1], sizes, **options
    )


def test_the_milan_squares_are_forecast_with_half_the_papers_errors(data_dir):
    squares = [pl.read_csv(data_dir / f"milan/ts_full_square_{square}.csv") for square in (4159, 5161)]
    activity = np.column_stack([square["internet"] for square in squares]).astype(np.float32)
    local_slots, december = squares[0]["time_ms"].to_numpy() // 600_000 + 6, 30 * SLOTS_PER_DAY
    thresholds = fit_thresholds("per-area", activity[:december])
    scores, _ = score_backtest(
        activity, local_slots, thresholds, range(december, december + 16 * SLOTS_PER_DAY)
    )
    default, markov, persistence, last_week = scores.accuracy[0][:, [0, 3, 6, 8]]
    assert (default >= [0.94, 0.925, 0.915, 0.915]).all()
    assert 1 - default[1] < (1 - markov[1]) / 2
    assert ((scores.interval_coverage >= 0.75) & (scores.interval_coverage <= 0.85)).all()
    # An independent prototype's figures for the baselines.
    assert markov == pytest.approx([0.931, 0.839, 0.843, 0.845], abs=0.005)
    assert persistence == pytest.approx([0.930, 0.821, 0.281, 0.810], abs=0.001)
    assert last_week == pytest.approx([0.892, 0.891, 0.892, 0.895], abs=0.001)


@pytest.mark.parametrize(
    "first_changed_slot", [5, SLOTS_PER_DAY, 3 * SLOTS_PER_DAY + 70, 8 * SLOTS_PER_DAY + 143]
)
def test_changing_later_data_changes_no_earlier_prediction(first_changed_slot):
    local_slots = make_slots(11)
    activity = sample_counts(compute_office_rates(local_slots, [0, 0.3, 30, 300]))
    changed = activity.copy()
    changed[first_changed_slot:] = sample_counts(
        compute_office_rates(local_slots, [50, 50, 0, 2000]), seed=1
    )[first_changed_slot:]
    changed[first_changed_slot + 20 : first_changed_slot + 40] = np.nan
    thresholds = fit_thresholds((2, 40), activity)
    runs = [
        score_backtest(values, local_slots, thresholds, range(len(local_slots)))[1]
        for values in (activity, changed)
    ]
    for name in ("levels", "probabilities", "interval", "alerts"):
        first, second = (
            np.concatenate([getattr(predictions, name) for predictions in run], axis=-2) for run in runs
        )
        np.testing.assert_array_equal(first[..., :first_changed_slot, :], second[..., :first_changed_slot, :])
        assert name == "alerts" or not np.array_equal(first, second)


def test_partial_fit_by_single_slots_matches_a_batch_fit():
    local_slots = make_slots(3.5)
    activity = sample_counts(compute_office_rates(local_slots, [0.1, 5, 200]))
    online = Forecaster(3)
    for slot in range(len(local_slots) - 9):
        online.partial_fit(activity[slot : slot + 1], local_slots[slot : slot + 1])
    batch_mean = (
        fit_forecaster(activity, local_slots)
        .predict(make_next_day_slots(local_slots), origin_count=10)
        .mean[:, 0]
    )
    np.testing.assert_allclose(
        online.predict(make_next_day_slots(local_slots[:-9])).mean[:, 0], batch_mean, rtol=1e-4
    )


def test_forecasts_are_scale_equivariant():
    local_slots = make_slots(9.4)
    activity = sample_counts(compute_office_rates(local_slots, SIZES))
    small, large = (
        fit_forecaster(activity * unit, local_slots).predict(make_next_day_slots(local_slots))
        for unit in (2**-10, 2**20)
    )
    np.testing.assert_allclose(small.mean * 2**30, large.mean, rtol=1e-3)


@pytest.mark.parametrize("size", [0.05, 1, 30])
def test_probabilities_are_calibrated_from_rare_events_to_many(size):
    local_slots = make_slots(13)
    activity = sample_counts(compute_office_rates(local_slots, size * np.geomspace(0.5, 2, 40)))
    thresholds = fit_thresholds("auto", activity)
    scores, predictions = score_backtest(
        activity, local_slots, thresholds, range(8 * SLOTS_PER_DAY, 12 * SLOTS_PER_DAY)
    )
    hour_ahead = np.concatenate([batch.probabilities[0, :, 3] for batch in predictions], axis=1)
    outcomes = (
        thresholds.classify_activity(activity[8 * SLOTS_PER_DAY + 6 : 12 * SLOTS_PER_DAY + 6])
        == np.arange(3)[:, None, None]
    )
    by_decile = np.bincount((hour_ahead * 9.99).astype(int).ravel(), (hour_ahead - outcomes).ravel())
    assert np.abs(by_decile).sum() / hour_ahead.size < 0.015
    assert (scores.brier_score[0, 0] < scores.brier_score[0, 2]).all()
    assert (scores.interval_coverage > 0.78).all()
    assert scores.alert_count <= 1


@pytest.mark.parametrize("mean", [0.02, 0.7, 4, 60])
def test_mostly_counting_noise_follows_the_negative_binomial(mean):
    shape = max(20, 4 * mean)
    exact = stats.nbinom(shape, shape / (shape + mean))
    low, high = exact.ppf(0.4) + 1, exact.ppf(0.8) + 1
    forecast = ForecastDistribution(*(np.array([value]) for value in (mean, 1, 1 / shape, 1)))
    expected = [exact.cdf(low - 1), exact.cdf(high) - exact.cdf(low - 1), exact.sf(high)]
    assert forecast.compute_level_probabilities(
        LevelThresholds(np.array([low]), np.array([high]))
    ).ravel() == pytest.approx(expected, abs=0.02)
    assert np.ravel(forecast.compute_interval()) == pytest.approx(exact.ppf([0.1, 0.9]), abs=1)


@pytest.mark.parametrize("dispersion", [0.001, 0.05, 0.3])
def test_rate_noise_is_right_skewed_and_its_probabilities_match_its_quantiles(dispersion):
    forecast = ForecastDistribution(*(np.array([value]) for value in (1e5, 1, dispersion, 1)))
    quantiles = np.concatenate([forecast.compute_quantile(z) for z in (-Z_80, 0, Z_80)])
    gamma_quantiles = stats.gamma(1 / dispersion, scale=1e5 * dispersion).ppf([0.1, 0.5, 0.9])
    assert quantiles[1] == pytest.approx(gamma_quantiles[1], rel=0.01)
    assert (quantiles[::2] > gamma_quantiles[::2]).all()
    assert forecast.compute_cdf(quantiles) == pytest.approx([0.1, 0.5, 0.9], abs=0.005)


def test_intervals_widen_at_the_time_of_day_that_has_been_volatile():
    local_slots, rng = make_slots(15), np.random.default_rng(0)
    rates = np.full((len(local_slots), 8), 1000.0)
    is_evening = local_slots % SLOTS_PER_DAY >= 108
    rates[is_evening] *= rng.lognormal(0, 0.4, (15, 8)).repeat(36, axis=0)
    stop = 14 * SLOTS_PER_DAY + 30
    model = fit_forecaster(sample_counts(rates)[:stop], local_slots[:stop])
    dispersion = model.predict_curve(local_slots[stop:]).dispersion.mean(axis=1)
    assert dispersion[126 - 30] > 2 * dispersion[66 - 30]


def test_a_lasting_change_of_level_is_followed_for_the_week_ahead():
    local_slots, stop = make_slots(25), 18 * SLOTS_PER_DAY
    rates = compute_office_rates(local_slots, SIZES)
    rates[14 * SLOTS_PER_DAY :] *= 2
    curve = fit_forecaster(sample_counts(rates)[:stop], local_slots[:stop]).predict_curve(local_slots[stop:])
    assert curve.mean.sum() / rates[stop:].sum() == pytest.approx(1, abs=0.2)


def test_a_quiet_first_weekend_does_not_make_monday_morning_a_surge():
    local_slots, stop = make_slots(9), 7 * SLOTS_PER_DAY + 30
    rates = compute_office_rates(local_slots, SIZES)
    rates[:, 0] = 0.05 + 50 * np.exp(-(((local_slots % (SLOTS_PER_DAY // 2) - 47) / 7) ** 2))
    rates[5 * SLOTS_PER_DAY : 7 * SLOTS_PER_DAY, 0] *= 0.07
    curve = fit_forecaster(sample_counts(rates)[:stop], local_slots[:stop]).predict_curve(local_slots[stop:])
    assert rates[stop + 17, 0] < SURGE_RATIO * curve.mean[17, 0]


def test_a_model_resumed_from_its_state_gives_the_same_forecasts():
    local_slots, stop = make_slots(28.5), 26 * SLOTS_PER_DAY
    activity = sample_counts(compute_office_rates(local_slots, [0, 0.1, 80]))
    original, resumed = fit_forecaster(activity[:stop], local_slots[:stop]), Forecaster(3)
    original.start_day(local_slots[stop])
    resumed.import_state(
        "model", {name: array.copy() for name, array in original.export_state("model").items()}
    )
    expected, actual = (
        model.partial_fit(activity[stop:], local_slots[stop:]).predict(make_next_day_slots(local_slots))
        for model in (original, resumed)
    )
    np.testing.assert_array_equal(actual.mean, expected.mean)
    np.testing.assert_array_equal(actual.dispersion, expected.dispersion)


def test_cold_start_tracks_the_level_on_day_one_and_the_profile_on_day_two():
    local_slots = make_slots(1.3)
    activity = sample_counts(compute_office_rates(local_slots, SIZES))
    assert np.median(
        compute_forecast_ratio(fit_forecaster(activity[:80], local_slots[:80]), local_slots[:80])[0]
    ) == pytest.approx(1, abs=0.15)
    assert np.median(
        compute_forecast_ratio(fit_forecaster(activity, local_slots), local_slots), axis=1
    ) == pytest.approx(1, abs=0.15)


def test_cold_start_forecasts_the_second_morning_from_the_first():
    local_slots = make_slots(1)
    assert np.median(
        compute_forecast_ratio(
            fit_forecaster(sample_counts(compute_office_rates(local_slots, SIZES)), local_slots), local_slots
        ),
        axis=1,
    ) == pytest.approx(1, abs=0.25)


def test_a_new_area_uses_the_network_profile():
    local_slots = make_slots(9.25)
    activity = sample_counts(compute_office_rates(local_slots, SIZES))
    activity[:-24, -1] = 0
    assert compute_forecast_ratio(fit_forecaster(activity, local_slots), local_slots)[:, -1] == pytest.approx(
        1, abs=0.2
    )


def test_a_gap_is_not_learned_as_zero_activity():
    local_slots = make_slots(16.5)
    activity = sample_counts(compute_office_rates(local_slots, SIZES))
    activity[9 * SLOTS_PER_DAY + 30 : 12 * SLOTS_PER_DAY] = activity[-40:] = np.nan
    assert np.median(
        compute_forecast_ratio(fit_forecaster(activity, local_slots), local_slots), axis=1
    ) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("shift", [6, -6])
def test_the_profile_follows_local_time_across_daylight_saving_changes(shift):
    local_slots = make_slots(15.5)
    local_slots[13 * SLOTS_PER_DAY + 18 :] += shift
    activity = sample_counts(compute_office_rates(local_slots, SIZES))
    for stop in (13 * SLOTS_PER_DAY - 1, 14 * SLOTS_PER_DAY + 50):
        ratios = compute_forecast_ratio(
            fit_forecaster(activity[:stop], local_slots[:stop]),
            None,
            future_local_slots=local_slots[stop : stop + SLOTS_PER_DAY],
        )
        assert np.median(ratios, axis=1) == pytest.approx(1, abs=0.12)


def test_a_holiday_is_detected_by_morning_and_does_not_bias_the_next_week():
    local_slots, holiday = make_slots(23.4), slice(16 * SLOTS_PER_DAY, 17 * SLOTS_PER_DAY)
    rates = compute_office_rates(local_slots, SIZES)
    rates[holiday] = rates[6 * SLOTS_PER_DAY : 7 * SLOTS_PER_DAY]
    activity, morning = sample_counts(rates), holiday.start + 56
    forecast = (
        fit_forecaster(activity[:morning], local_slots[:morning])
        .predict(local_slots[morning : morning + SLOTS_PER_DAY])
        .mean[:, 0]
    )
    assert np.median(forecast / rates[morning - 1 + HORIZON_SLOTS], axis=1) == pytest.approx(1, abs=0.25)
    assert np.median(
        compute_forecast_ratio(fit_forecaster(activity, local_slots), local_slots), axis=1
    ) == pytest.approx(1, abs=0.1)


def test_the_weekend_can_be_any_days():
    local_slots = make_slots(10.5)
    model = fit_forecaster(
        sample_counts(compute_office_rates(local_slots, SIZES, weekend=(4,))), local_slots, weekend=(4,)
    )
    assert np.median(compute_forecast_ratio(model, local_slots, weekend=(4,))[-1]) == pytest.approx(
        1, abs=0.15
    )


@pytest.mark.parametrize("seed", range(12))
def test_any_history_gives_probabilities(seed):
    rng = np.random.default_rng(seed)
    local_slots = make_slots(
        rng.choice([0.01, 0.5, 2, 9]), start=MONDAY_SLOT + rng.integers(7 * SLOTS_PER_DAY)
    )
    activity = sample_counts(compute_office_rates(local_slots, [0, 0.01, 1, 1e4, 5, 5]), seed) * np.float32(
        10.0 ** rng.integers(-4, 10)
    )
    activity[:, 4] = 7
    activity[rng.integers(len(local_slots)) :, 5] = 0
    activity[rng.random(len(local_slots)) < rng.choice([0, 0.5, 0.99])] = np.nan
    forecast = fit_forecaster(activity, local_slots).predict(make_next_day_slots(local_slots))
    probabilities = forecast.compute_level_probabilities(
        fit_thresholds(["auto", "per-area"][seed % 2], activity)
    )
    lower, upper = forecast.compute_interval()
    assert (probabilities >= 0).all() and np.allclose(probabilities.sum(axis=0), 1)
    assert np.isfinite(forecast.mean).all() and (lower >= 0).all() and (lower <= upper).all()
    assert (probabilities[0, :, :, 0] == 1).all()


def test_surges_and_outages_raise_alerts_while_they_last_and_gaps_do_not():
    local_slots, noon = make_slots(11), 9 * SLOTS_PER_DAY + 72
    activity = sample_counts(compute_office_rates(local_slots, [100, 100, 6, 100]))
    activity[noon : noon + 6, 0] *= 4
    activity[noon : noon + 30, 1:3] = 0
    activity[noon : noon + 30, 3] = np.nan
    _, predictions = score_backtest(
        activity, local_slots, fit_thresholds("auto", activity), range(len(local_slots))
    )
    alerts = np.concatenate([batch.alerts for batch in predictions])
    assert (alerts[noon : noon + 6, 0] == SURGE).all()
    assert (alerts[noon : noon + 30, 1] == OUTAGE).all()
    assert (alerts[noon + 9 : noon + 30, 2] == OUTAGE).all()
    assert not alerts[:noon].any() and not alerts[:, 3].any()
    assert not alerts[noon + 30 :].any()


def test_a_square_with_a_tiny_share_of_a_busy_cell_raises_no_false_alarms():
    local_slots = make_slots(11)
    activity = sample_counts(compute_office_rates(local_slots, [0.3] * 20)) + 1e-4 * sample_counts(
        compute_office_rates(local_slots, [1] * 20), seed=1
    )
    assert (
        score_backtest(
            activity,
            local_slots,
            fit_thresholds("auto", activity),
            range(7 * SLOTS_PER_DAY, 11 * SLOTS_PER_DAY),
        )[0].alert_count
        == 0
    )
