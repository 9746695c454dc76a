"""Home and work, decided together from the days and hours at which each location is seen.

A small neural network scores each candidate location for each role. A conditional logit then gives every
(home, work) pair a probability, where either may be absent. The confidence of a result is its marginal
probability. When a home or workplace stops being visited, the pair is decided again from the days since then.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from models.routines.change_points import count_days_by_period, find_change_days
from models.routines.home_work_features import MAX_CANDIDATES, find_candidates
from models.routines.visits import Visits

WEIGHTS_PATH = Path(__file__).with_name("home_work_weights.json")  # from `benchmarks.home_work_fit`
# A role is filled if it is among the candidates with this probability: the home's, then the workplace's.
# Everyone has a home, so a doubtful one is returned with its low confidence.
MIN_ROLE_PROBABILITY = (0.15, 0.3)
# Shorter absences are taken for holidays: from home, then from work.
MIN_ABSENCE_DAYS = (10, 21)
MIN_CHANGE_CONFIDENCE = 0.5
MIN_NO_WORK_CONFIDENCE = 0.9  # to remove a workplace that nothing replaces
MAX_CHANGE_POINTS = 3
UNCHANGED_ROLE_LOG_ODDS = 5.0  # after a change point, the prior for the other role
MIN_ESTABLISHED_DAYS = 3
MAX_SCORE = 40.0  # keeps the products of exponentials finite


@dataclass(frozen=True)
class HomeWork:
    """Arrays of shape (2, subscribers): the home's row, then the workplace's."""

    location: NDArray[np.int64]
    """Indices of the locations in `Visits`, or -1 for none."""
    confidence: NDArray[np.float64]
    """The probability of that result, including a result of -1."""
    former_location: NDArray[np.int64]
    """The result before any change point."""


@dataclass(frozen=True)
class RoleNetwork:
    """One hidden layer of rectified linear units. Each matrix has its biases in the last column."""

    hidden: NDArray[np.float32]
    """(units, features + 1)."""
    output: NDArray[np.float32]
    """(3, units + 1): log-odds of being the home, the workplace, and, given the home, of no workplace."""

    def compute_scores(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the scores (3, candidates) of `features` (features, candidates)."""
        units = self.hidden[:, :-1] @ features
        units += self.hidden[:, -1:]
        return self.output[:, :-1] @ np.maximum(units, 0, out=units) + self.output[:, -1:]


@cache
def load_default_network() -> RoleNetwork:
    """Return the network fitted to real check-ins and simulated subscribers."""
    weights = json.loads(WEIGHTS_PATH.read_text())
    return RoleNetwork(*(np.array(weights[name], np.float32) for name in ("hidden", "output")))


def compute_marginals(
    odds: NDArray, no_home_odds: NDArray | float = 1.0, neither_odds: NDArray | float = 1.0
) -> NDArray[np.float64]:
    """Return the probabilities of the three roles, from their `odds` (3, subscribers, `MAX_CANDIDATES`).

    `no_home_odds` stands for the home's odds in a pair with only a workplace, and `neither_odds` for an empty
    pair's. Each is a scalar or has shape (subscribers, 1).
    """
    home, work, no_work = odds
    other_home, other_work = odds[:2] @ (1 - np.eye(MAX_CANDIDATES))
    masses = np.stack([home * (other_work + no_work), work * (other_home + no_home_odds), home * no_work])
    return masses / (neither_odds + (masses[0] + work * no_home_odds).sum(axis=1, keepdims=True))


def infer_home_work(
    visits: Visits, weekend_days: tuple[int, ...], network: RoleNetwork | None = None
) -> HomeWork:
    """Return each subscriber's current home and workplace in `visits`. In `weekend_days`, Monday is 0.

    `network` replaces the default one. A result depends only on that subscriber's own visits.
    """
    network = network or load_default_network()
    first_day = np.zeros(visits.subscriber_count, np.int64)
    location, confidence = _select_pairs(visits, weekend_days, network, first_day)
    result = HomeWork(location, confidence, location.copy())
    _apply_changes(visits, weekend_days, network, first_day, location, confidence, MAX_CHANGE_POINTS)
    return result


def _apply_changes(
    visits: Visits,
    weekend_days: tuple[int, ...],
    network: RoleNetwork,
    first_day: NDArray[np.int64],
    location: NDArray[np.int64],
    confidence: NDArray[np.float64],
    max_change_count: int,
) -> None:
    """Update `location` and `confidence` (2, subscribers) in place, for change points after `first_day`."""
    if not max_change_count or location.max(initial=-1) < 0:
        return
    change_days = find_change_days(visits, first_day, np.ascontiguousarray(location), MIN_ABSENCE_DAYS)
    if not len(changed := np.flatnonzero(change_days.max(axis=0) >= 0)):
        return
    subset, change_days = visits.select_subscribers(changed), change_days[:, changed]
    offset = visits.location_starts[changed] - subset.location_starts[:-1]
    old_location = np.where(location[:, changed] < 0, -1, location[:, changed] - offset)
    first_day = change_days.max(axis=0)
    periods = count_days_by_period(subset, first_day)

    prior = np.zeros((3, len(subset.cell)))
    is_unchanged = (change_days < 0) & (old_location >= 0)
    prior[np.nonzero(is_unchanged)[0], old_location[is_unchanged]] = UNCHANGED_ROLE_LOG_ODDS
    # A location that appears only after the change point may be the replacement, whatever its role was.
    prior[:, periods.visit_days[0] < MIN_ESTABLISHED_DAYS] = 0
    prior[2] = UNCHANGED_ROLE_LOG_ODDS * (old_location[1] < 0)[subset.location_subscriber]
    new_location, new_confidence = _select_pairs(subset, weekend_days, network, first_day, prior)

    role = change_days.argmax(axis=0), np.arange(len(changed))
    is_accepted = (new_location[0] >= 0) & (new_confidence[role] >= MIN_CHANGE_CONFIDENCE)
    is_accepted &= np.where(
        new_location[role] < 0,
        new_confidence[role] >= MIN_NO_WORK_CONFIDENCE,
        periods.is_replacement(old_location[role], new_location[role]),
    )
    new_location[:, ~is_accepted] = -1
    _apply_changes(
        subset, weekend_days, network, first_day, new_location, new_confidence, max_change_count - 1
    )
    location[:, changed[is_accepted]] = np.where(new_location < 0, -1, new_location + offset)[:, is_accepted]
    confidence[:, changed[is_accepted]] = new_confidence[:, is_accepted]


def _select_pairs(
    visits: Visits,
    weekend_days: tuple[int, ...],
    network: RoleNetwork,
    first_day: NDArray[np.int64],
    prior: NDArray | None = None,
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the likeliest locations (2, subscribers) from `first_day` on, and their probabilities.

    `prior` (3, locations) is added to the scores.
    """
    candidates = find_candidates(visits, weekend_days, first_day)
    is_candidate = candidates.location >= 0
    scores = network.compute_scores(candidates.features).clip(-MAX_SCORE, MAX_SCORE)
    if prior is not None:
        scores += prior[:, candidates.location[is_candidate]]
    odds = np.zeros((3, *is_candidate.shape))
    odds[:, is_candidate] = np.exp(scores)
    marginals = compute_marginals(odds)[:2]
    role_probability = marginals.sum(axis=2)
    # A location that is the likeliest for both roles takes the one in which it is likelier.
    subscribers, best = np.arange(len(is_candidate)), marginals.argmax(axis=2)
    is_filled = role_probability >= np.array(MIN_ROLE_PROBABILITY)[:, None]
    conflicts = subscribers[(best[0] == best[1]) & is_filled.all(axis=0)]
    marginals[marginals[:, conflicts, best[0, conflicts]].argmin(axis=0), conflicts, best[0, conflicts]] = 0
    best, probability = marginals.argmax(axis=2), marginals.max(axis=2)
    is_filled &= probability > 0
    return (
        np.where(is_filled, candidates.location[subscribers, best], -1),
        np.where(is_filled, probability, 1 - role_probability),
    )
