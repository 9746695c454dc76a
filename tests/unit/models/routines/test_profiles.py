from dataclasses import replace

import numpy as np
import pytest

from models.routines import bias
from models.routines.profiles import GROUPS, HOME, WORK, compute_profiles
from models.routines.sampler import fit_patterns
from models.routines.visits import Visits
from tests.support.routines_city import simulate_visits

SURVEY = {"worker": 0.40, "homemaker": 0.26, "student": 0.34}


@pytest.fixture(scope="module")
def city():
    visits, truth = simulate_visits(1200, 14, seed=3)
    patterns = fit_patterns(visits)
    return visits, patterns, compute_profiles(visits, patterns, (5, 6)), {c.name: c.to_numpy() for c in truth}


def test_planted_homes_and_workplaces_are_recovered(city):
    *_, profiles, truth = city
    assert (profiles.home == truth["home"]).mean() > 0.99
    assert (profiles.work == truth["work"]).mean() > 0.97
    assert (profiles.work[truth["routine"] == "homemaker"] == -1).mean() > 0.98


def test_planted_routines_are_recovered(city):
    *_, profiles, truth = city
    expected = np.where(truth["routine"] == "homemaker", "stays_home", "works_away")
    assert (np.array(GROUPS)[profiles.group] == expected).mean() > 0.97


def test_presence_is_a_distribution_that_covers_hours_with_no_record(city):
    *_, profiles, truth = city
    assert np.allclose(profiles.presence.sum(axis=-1), 1, atol=1e-4)
    assert np.allclose(profiles.topic_mixture.sum(axis=1), 1, atol=1e-4)
    workers = profiles.presence[(truth["routine"] == "worker") & (profiles.sightings[:, 4].sum(axis=1) == 0)]
    assert workers[:, 0, 4, HOME].mean() > 0.8
    assert workers[:, 0, 11, WORK].mean() > 0.7
    assert workers[:, 1, 11, WORK].mean() < 0.2


def test_fold_in_is_independent_of_other_subscribers(city):
    visits, patterns, profiles, _ = city
    subscribers = np.array([700, 3, 41])
    subset_profiles = compute_profiles(visits.select_subscribers(subscribers), patterns, (5, 6))
    assert np.array_equal(subset_profiles.work, profiles.work[subscribers])
    assert np.allclose(subset_profiles.presence, profiles.presence[subscribers], atol=1e-5)


def test_weekend_days_are_configurable(city):
    visits, _, profiles, _ = city
    shifted_visits = replace(visits, weekday=(visits.weekday + 6) % 7, day=visits.day + 6)
    shifted_profiles = compute_profiles(shifted_visits, fit_patterns(shifted_visits), (4, 5))
    assert np.array_equal(shifted_profiles.sightings.sum(axis=2), profiles.sightings.sum(axis=2))
    assert (shifted_profiles.work == profiles.work).mean() > 0.99


@pytest.mark.parametrize(
    ("days", "hours", "expected_home", "expected_work"),
    [
        ([0], [23] * 30, -1, -1),
        ([0, 1], [22, 23], 7, -1),
        ([0, 1, 2], [23], 7, -1),
        (range(5), [2], 7, -1),
        (range(30), [6, 20], 7, -1),
        (range(4), [10], -1, 7),
        (range(5), [10, 14], -1, 7),
    ],
)
def test_sole_location_needs_two_days_and_takes_the_role_of_its_hours(
    city, days, hours, expected_home, expected_work
):
    day, hour = (grid.ravel() for grid in np.meshgrid(days, hours))
    profiles = compute_profiles(Visits.from_records(2, day * 0, day * 0 + 7, day, hour), city[1], (5, 6))
    assert profiles.home.tolist() == [expected_home, -1]
    assert profiles.work.tolist() == [expected_work, -1]
    assert (profiles.group[0] == 0) == (expected_home < 0)


def fit_correction(city, student_fraction, own_curves):
    *_, profiles, truth = city
    mask = (truth["routine"] != "student") | (
        np.random.default_rng(0).random(len(profiles.home)) < student_fraction
    )
    curves = np.array([bias.TYPICAL_CURVES[group] for group in SURVEY])
    if own_curves:
        counts = np.array(
            [profiles.sightings[truth["routine"] == group].sum(axis=0) + 0.1 for group in SURVEY]
        )
        curves = counts / counts.sum(axis=2, keepdims=True)
    likelihood = bias.compute_group_likelihoods(profiles.sightings[mask], profiles.work[mask] >= 0, curves)
    error = bias.SURVEY_CURVE_ERROR if own_curves else bias.TYPICAL_CURVE_ERROR
    true_share = np.array([(truth["routine"][mask] == group).mean() for group in SURVEY])
    return bias.BiasCorrection(np.array(list(SURVEY.values())), error).fit(likelihood), true_share


@pytest.mark.parametrize("own_curves", [True, False])
def test_underrepresented_group_is_detected_and_reweighted(city, own_curves):
    correction, true_share = fit_correction(city, 1, own_curves)
    assert (np.abs(correction.subscriber_share - true_share) < correction.margin).all()
    assert correction.subscriber_share[2] + correction.margin[2] < SURVEY["student"]
    assert correction.is_correctable.all()
    assert np.allclose(
        (correction.membership * correction.weight).mean(axis=0), correction.survey_share, atol=1e-3
    )
    subscribers = np.arange(len(correction.membership))
    count, margin = correction.estimate_counts(subscribers, subscribers % 2, 2)
    assert count.sum() == pytest.approx(len(subscribers), rel=1e-3)
    assert (margin > 1.96 * np.sqrt(count)).all()


@pytest.mark.parametrize("own_curves", [True, False])
def test_an_absent_group_is_too_rare_to_correct(city, own_curves):
    correction, _ = fit_correction(city, 0, own_curves)
    assert correction.is_correctable.tolist() == [True, True, False]
    assert correction.weight[2] == 1


def test_diary_rows_give_hourly_curves():
    rows = np.array([[1, 18, 8.5, HOME], [1, 9, 17, WORK], [2, 0, 24, HOME]])
    curves = bias.compute_diary_curves(*rows.T)
    assert curves[[3, 8, 12, 17, 20]].tolist() == [
        [1, 0, 0],
        [0.75, 0, 0.25],
        [0.5, 0.5, 0],
        [0.5, 0, 0.5],
        [1, 0, 0],
    ]
