from dataclasses import replace

import numpy as np
import pytest

from models.routines.home_work import compute_marginals, infer_home_work
from models.routines.home_work_features import (
    GAP_HOURS,
    HOUR_RANGES,
    MAX_CANDIDATES,
    SPAN_HOURS,
    find_candidates,
)
from models.routines.model import RoutineModel
from models.routines.profiles import GROUPS, HOME, get_location_cells
from models.routines.visits import Visits
from tests.support.shift_workers import HOME_CELL, NEW_HOME_CELL, WORK_CELL, simulate_sightings

WEEKEND_DAYS = (5, 6)


def infer_cells(sightings):
    visits = sightings.to_visits()
    return get_location_cells(visits, infer_home_work(visits, WEEKEND_DAYS).location)


@pytest.mark.parametrize("shift", ["day", "night", "none"])
@pytest.mark.parametrize(
    ("days_away", "expected_home"), [(7, HOME_CELL), (14, NEW_HOME_CELL), (36, NEW_HOME_CELL)]
)
def test_home_follows_a_move_but_not_a_week_away(shift, days_away, expected_home):
    home, work = infer_cells(simulate_sightings(shift, 80, 120, absence=(120 - days_away, 120), seed=1))
    assert np.mean(home == expected_home) > 0.9
    assert np.mean(work == (-1 if shift == "none" else WORK_CELL)) > 0.8


def test_second_move_is_detected():
    sightings = simulate_sightings("day", 50, 150, absence=(90, 150))
    cell = np.where((sightings.cell == NEW_HOME_CELL) & (sightings.day >= 136), 999, sightings.cell)
    assert np.mean(infer_cells(replace(sightings, cell=cell))[0] == 999) > 0.9


def test_new_workplace_is_detected_and_the_home_is_unchanged():
    sightings = simulate_sightings("day", 50, 120)
    cell = np.where((sightings.cell == WORK_CELL) & (sightings.day >= 92), 999, sightings.cell)
    home, work = infer_cells(replace(sightings, cell=cell))
    assert np.mean((home == HOME_CELL) & (work == 999)) > 0.9


def test_night_workers_and_movers_have_the_correct_routine():
    visits = simulate_sightings("night", 150, 60, absence=(46, 60)).to_visits()
    profiles = RoutineModel(WEEKEND_DAYS).fit(visits).predict(visits)
    assert np.mean(profiles.group == GROUPS.index("works_away")) > 0.9
    assert profiles.presence[:, 0, 13, HOME].mean() > 0.5


def test_absence_without_a_replacement_keeps_the_home():
    sightings = simulate_sightings("day", 80, 120)
    home, work = infer_cells(sightings.select_rows((sightings.cell != HOME_CELL) | (sightings.day < 90)))
    assert np.mean((home == HOME_CELL) & (work == WORK_CELL)) > 0.9


def test_workplace_is_removed_when_its_hours_are_spent_at_home():
    sightings = simulate_sightings("day", 80, 120)
    cell = np.where((sightings.cell == WORK_CELL) & (sightings.day >= 80), HOME_CELL, sightings.cell)
    home, work = infer_cells(replace(sightings, cell=cell))
    assert np.mean((home == HOME_CELL) & (work == -1)) > 0.9


def test_confidence_is_close_to_the_accuracy_on_sparse_records():
    visits = simulate_sightings("evening", 600, 14, records_per_day=1.5).to_visits()
    result = infer_home_work(visits, WEEKEND_DAYS)
    home, confidence = get_location_cells(visits, result.location[0]), result.confidence[0]
    assert np.mean(home >= 0) > 0.9
    is_correct, confidence = home[home >= 0] == HOME_CELL, confidence[home >= 0]
    assert is_correct.mean() == pytest.approx(confidence.mean(), abs=0.15)
    assert is_correct[confidence > 0.8].mean() > is_correct[confidence <= 0.8].mean() + 0.1


def test_results_depend_on_neither_the_first_week_nor_other_subscribers():
    visits = simulate_sightings("night", 40, 60, records_per_day=3, absence=(45, 60)).to_visits()
    subset = visits.select_subscribers(np.arange(40)[::-3])
    result = infer_home_work(visits, WEEKEND_DAYS)
    subset_result = infer_home_work(replace(subset, day=subset.day + 7 * 2900), WEEKEND_DAYS)
    assert np.array_equal(
        get_location_cells(subset, subset_result.location),
        get_location_cells(visits, result.location)[:, ::-3],
    )
    assert np.allclose(subset_result.confidence, result.confidence[:, ::-3], atol=1e-4)


def test_no_records_give_no_locations():
    result = infer_home_work(Visits.from_records(2, *np.zeros((4, 0), int)), WEEKEND_DAYS)
    assert result.location.tolist() == [[-1, -1], [-1, -1]]


def test_candidates_and_their_sequence_features_equal_the_set_oracle():
    rng = np.random.default_rng(0)
    cell, day, hour = rng.zipf(1.3, 200) % 25, rng.integers(1, 30, 200), rng.integers(24, size=200)
    visits = Visits.from_records(1, 0 * day, cell, day, hour)
    candidates = find_candidates(visits, WEEKEND_DAYS, np.array([5]))
    days_by_cell = {c: set(day[(cell == c) & (day >= 5)]) for c in np.unique(cell)}
    expected_cells = sorted(days_by_cell, key=lambda c: -len(days_by_cell[c]))[:MAX_CANDIDATES]
    assert visits.cell[candidates.location[0]].tolist() == expected_cells
    times = day * 24 + hour
    for features, candidate_cell in zip(candidates.features.T, expected_cells, strict=True):
        expected = 0
        for visit_day in days_by_cell[candidate_cell]:
            own_times = times[(cell == candidate_cell) & (day == visit_day)]
            first, last = own_times.min(), own_times.max()
            gaps = (
                (times[times > last] - last).min(initial=99),
                (first - times[times < first]).min(initial=99),
            )
            is_near = [gap <= hours for hours in GAP_HOURS for gap in gaps]
            expected += np.array([*is_near, *(last - first >= hours for hours in SPAN_HOURS)], int)
        first_feature = 7 + len(HOUR_RANGES) - 1 + 8
        actual = features[first_feature : first_feature + len(expected)]
        assert np.allclose(actual, expected / (len(days_by_cell[candidate_cell]) + 1))


def test_marginals_equal_the_sum_over_all_pairs():
    home, work, no_work = odds = np.random.default_rng(0).lognormal(size=(3, MAX_CANDIDATES))
    pairs = np.outer([*home, 1], [*work, 1])
    pairs[:-1, -1] *= no_work
    np.fill_diagonal(pairs[:-1, :-1], 0)
    expected = np.array([pairs[:-1].sum(axis=1), pairs[:, :-1].sum(axis=0), pairs[:-1, -1]]) / pairs.sum()
    assert np.allclose(compute_marginals(odds[:, None])[:, 0], expected)
