"""Fits the home and work network, and writes `models/routines/home_work_weights.json`.

    python -m benchmarks.home_work_fit DIRECTORY

DIRECTORY is that of `benchmarks.check_ins`. The fit reads only its design people, and simulated ones.
It then prints the accuracy on the design people, cross-validated by person.
"""

import json
import sys
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import check_ins, foursquare
from models.routines import home_work
from models.routines.evaluation import Sightings
from models.routines.home_work_features import find_candidates
from tests.support.routines_city import simulate_visits
from tests.support.shift_workers import HOME_CELL, WORK_CELL, simulate_sightings

UNLABELLED = -2
# Each source's share of the training examples.
CHECK_IN_SHARE, CITY_SHARE, SINGLE_LOCATION_SHARE = 0.63, 0.1, 0.02
SHIFT_SHARES = {"day": 0.04, "evening": 0.03, "night": 0.06, "none": 0.12}
# A person with no labelled home may not check in there, or its venue may be miscategorized. Likewise work.
MISSING_LABEL_WEIGHTS = {-1: 0.3, UNLABELLED: 0.7}
WINDOW_DAYS = (320, 320, 320, 320, 180, 180, 90, 90, 60, 30, 30, 14)
FOLD_COUNT = 4
NETWORK_COUNT, UNIT_COUNT = 4, 16
STEP_COUNT, BATCH_SIZE, LEARNING_RATE, L2_PENALTY = 500, 256, 0.02, 0.008


@dataclass(frozen=True)
class Examples:
    """One row per subscriber. Arrays by candidate are padded to `MAX_CANDIDATES`."""

    features: np.ndarray
    """(examples, candidates, features)."""
    is_candidate: np.ndarray
    is_allowed: np.ndarray
    """(examples, 2, candidates + 1): the homes and workplaces that fit the labels. The last is none."""
    weight: np.ndarray
    person: np.ndarray
    """The id of a real person, or -1."""

    def select_rows(self, rows) -> Examples:
        return Examples(*(array[rows] for array in vars(self).values()))


def build_examples(visits, home, work, total_weight, person=-1) -> Examples:
    """Label `visits` with the cells `home` and `work`, which may be -1 for none or `UNLABELLED`."""
    count = visits.subscriber_count
    candidates = find_candidates(visits, check_ins.WEEKEND_DAYS, np.zeros(count, np.int64))
    is_candidate = candidates.location >= 0
    features = np.zeros((*is_candidate.shape, len(candidates.features)), np.float32)
    features[is_candidate] = candidates.features.T
    labels = np.column_stack([np.broadcast_to(cells, count) for cells in (home, work)])[:, :, None]
    # One cell cannot fill both roles, and a person with neither label says nothing about having a workplace.
    labels[labels[:, 0, 0] == labels[:, 1, 0], 1] = UNLABELLED
    is_match = (visits.cell[candidates.location][:, None] == labels) & is_candidate[:, None]
    # A true location that is not a candidate makes "none" the correct result.
    is_allowed = np.dstack([is_match, ~is_match.any(axis=2)]) | (labels == UNLABELLED)
    is_used = is_candidate[:, 0] & (labels != UNLABELLED).any(axis=(1, 2))
    weight = np.full(count, total_weight / count)
    return Examples(features, is_candidate, is_allowed, weight, np.broadcast_to(person, count)).select_rows(
        is_used
    )


def sample_window(rows: pl.DataFrame, day_count: int, rng) -> pl.DataFrame:
    """Return a random `day_count` days of each person in `rows`, thinned, with one-off venues added.

    The data lacks rarely visited venues, which had a third of the check-ins.
    """
    subscriber, person_count = rows["subscriber"].to_numpy(), rows["subscriber"].max() + 1
    start = rng.integers(321 - day_count, size=person_count)[subscriber]
    is_retained = rng.random(len(rows)) < rng.uniform(0.6, 1.2, person_count)[subscriber]
    rows = rows.filter(pl.col("day").is_between(pl.Series(start), pl.Series(start + day_count)), is_retained)
    extra = rows.filter(rng.random(len(rows)) < rng.uniform(0, 0.9, person_count)[rows["subscriber"]])
    hour = pl.col("day") * 24 + pl.col("hour") + pl.Series(rng.integers(-2, 9, len(extra)))
    extra = extra.with_columns(
        cell=-10 - pl.int_range(pl.len()), day=hour // 24, hour=hour % 24, category=None
    )
    return pl.concat([rows, extra])


def iter_check_in_examples(directory: Path):
    rng, all_rows = np.random.default_rng(0), check_ins.read_check_ins(directory, is_held_out=False)
    people = all_rows["person"].unique().sort().to_numpy()
    for cell, day_count in product(check_ins.CELL_IDS.values(), 2 * WINDOW_DAYS):
        rows = sample_window(all_rows.with_columns(cell=cell), day_count, rng)
        visits = check_ins.build_sightings(rows).to_visits()
        labels = np.array(
            [check_ins.find_labels(rows, regex) for regex in check_ins.LABEL_CATEGORIES.values()]
        )
        for missing_label, weight in MISSING_LABEL_WEIGHTS.items():
            cells = np.where(labels < 0, missing_label, labels)
            yield build_examples(visits, *cells, weight, people[: visits.subscriber_count])


def iter_simulated_examples():
    rng = np.random.default_rng(0)
    city_windows = ((1200, 3), (1200, 7), (1200, 14), (600, 45))
    for subscriber_count, day_count in city_windows:
        visits, truth = simulate_visits(subscriber_count, day_count, seed=100 + day_count)
        yield build_examples(visits, truth["home"], truth["work"], CITY_SHARE / len(city_windows))
    windows = list(product((5, 14, 30, 90, 300), (0.7, 2, 6, 15)))
    for (shift, share), (day_count, rate) in product(SHIFT_SHARES.items(), windows):
        count = 40 if day_count * rate > 1000 else 120
        sightings = simulate_sightings(shift, count, day_count, rate, seed=rng.integers(100, 2**31))
        # A neighbouring cell serves up to 40% of the records of half of the people.
        neighbour_share = rng.uniform(-0.4, 0.4, count)[sightings.subscriber]
        cell = sightings.cell + 1000 * (rng.random(len(neighbour_share)) < neighbour_share)
        work = -1 if shift == "none" else WORK_CELL
        yield build_examples(replace(sightings, cell=cell).to_visits(), HOME_CELL, work, share / len(windows))
    # People seen at one location, in a few hours: a workplace in office hours, and otherwise the home.
    windows = list(product((2, 3, 5, 14, 60), (1, 3), (1, 4), (False, True)))
    for day_count, rate, width_hours, is_office in windows:
        subscriber = np.repeat(np.arange(60), rng.poisson(1.5 * rate * day_count, 60))
        start = rng.integers(*((9, 17 - width_hours) if is_office else (19, 32 - width_hours)), 60)[
            subscriber
        ]
        day, hour = rng.integers([[day_count], [width_hours]], size=(2, len(subscriber)))
        sightings = Sightings(60, subscriber, 0 * day, day, (start + hour) % 24)
        visits = sightings.select_rows((day % 7 < 5) | (not is_office)).to_visits()
        labels = (-1, 0) if is_office else (0, -1)
        yield build_examples(visits, *labels, SINGLE_LOCATION_SHARE / len(windows))


def concatenate_examples(parts) -> Examples:
    return Examples(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def read_examples(directory: Path) -> Examples:
    real = concatenate_examples(iter_check_in_examples(directory))
    real = replace(real, weight=real.weight * CHECK_IN_SHARE / real.weight.sum())
    return concatenate_examples([real, *iter_simulated_examples()])


def compute_score_gradient(
    scores: np.ndarray, is_candidate: np.ndarray, is_allowed: np.ndarray
) -> np.ndarray:
    """Return the gradient by `scores` (3, examples, candidates) of the labels' negative log-likelihood."""
    odds = np.exp(scores.clip(-home_work.MAX_SCORE, home_work.MAX_SCORE), dtype=float) * is_candidate
    home, work = is_allowed[:, 0], is_allowed[:, 1]
    no_home, no_work = home[:, -1:], work[:, -1:]
    mask = np.stack(np.broadcast_arrays(home[:, :-1], work[:, :-1], no_work))
    return home_work.compute_marginals(odds) - home_work.compute_marginals(
        odds * mask, no_home, no_home & no_work
    )


def train_network(examples: Examples, seed: int) -> list[np.ndarray]:
    """Return the hidden and output matrices that Adam fits to `examples`, whose last feature is constant."""
    rng, feature_count = np.random.default_rng(seed), examples.features.shape[2]
    hidden = rng.normal(0, feature_count**-0.5, (UNIT_COUNT, feature_count)).astype(np.float32)
    output = rng.normal(0, 0.1, (3, UNIT_COUNT + 1)).astype(np.float32)
    moments = [np.zeros((2, *matrix.shape)) for matrix in (hidden, output)]
    batches = rng.choice(
        len(examples.weight), (STEP_COUNT, BATCH_SIZE), p=examples.weight / examples.weight.sum()
    )
    for step, rows in enumerate(batches, 1):
        batch = examples.select_rows(rows)
        features = batch.features.reshape(-1, feature_count)
        units = np.vstack([np.maximum(hidden @ features.T, 0), features[:, -1]])
        scores = (output @ units).reshape(3, BATCH_SIZE, -1)
        error = compute_score_gradient(scores, batch.is_candidate, batch.is_allowed)
        error = error.reshape(3, -1).astype(np.float32) / BATCH_SIZE
        gradients = ((output[:, :-1].T @ error) * (units[:-1] > 0)) @ features, error @ units.T
        for matrix, gradient, (mean, square) in zip((hidden, output), gradients, moments, strict=True):
            gradient[:, :-1] += L2_PENALTY * matrix[:, :-1]
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            rate = LEARNING_RATE * (1 - step / STEP_COUNT) / (1 - 0.9**step)
            matrix -= rate * mean / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
    return [hidden, output]


def fit_network(examples: Examples) -> home_work.RoleNetwork:
    """Return one network whose scores are the mean of `NETWORK_COUNT` networks fitted to `examples`."""
    features = examples.features[examples.is_candidate]
    mean, scale = features.mean(axis=0, dtype=float), features.std(axis=0, dtype=float)
    standardized = np.dstack(
        [(examples.features - mean.astype("f4")) / scale.astype("f4"), examples.is_candidate]
    )
    networks = [
        train_network(replace(examples, features=standardized), seed) for seed in range(NETWORK_COUNT)
    ]
    hidden = np.vstack([hidden for hidden, _ in networks])
    hidden[:, :-1] /= scale
    hidden[:, -1] -= hidden[:, :-1] @ mean
    biases = sum(output[:, -1:] for _, output in networks)
    output = np.hstack([*(output[:, :-1] for _, output in networks), biases]) / NETWORK_COUNT
    return home_work.RoleNetwork(hidden, output)


def write_network(network: home_work.RoleNetwork) -> None:
    weights = {name: matrix.astype(float).round(4).tolist() for name, matrix in vars(network).items()}
    home_work.WEIGHTS_PATH.write_text(json.dumps(weights).replace("], ", "],\n") + "\n")


def main(directory: Path) -> None:
    examples = read_examples(directory)
    write_network(fit_network(examples))
    networks = [
        fit_network(examples.select_rows((examples.person < 0) | (examples.person % FOLD_COUNT != fold)))
        for fold in range(FOLD_COUNT)
    ]
    rows = check_ins.read_check_ins(directory, is_held_out=False)
    for name, cell in check_ins.CELL_IDS.items():
        print(f"{name}, design people, in {FOLD_COUNT} folds")
        foursquare.measure_home_work(rows.with_columns(cell=cell), networks)


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
