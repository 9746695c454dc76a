"""Collapsed Gibbs sampling for the extended LDA of the ownership-bias paper, its Algorithm 1.

Every record (subscriber u, weekday d, hour t, location l) has a latent topic k, drawn with

    p(k) ∝ (n_uk + α) · (n_dk + γ)/(n_k + 7γ) · (n_tk + γ)/(n_k + 24γ) · (n_ulk + β)/(n_uk + L_u·β)

so a topic's times are shared by everyone and its locations belong to one subscriber. Three deviations: L_u
is the number of u's own locations, not the network's; n_ulk starts at 0, since the paper's start at 1
only adds 1 to β; and the initial topics are drawn by time of day, which shortens the burn-in.
"""

from dataclasses import dataclass, replace

import numpy as np
from numba import njit
from numpy.typing import NDArray

from models.grouped import compute_group_starts
from models.routines.simd import SIMD_WIDTH, broadcast_scalar, load_vector, sample_categorical, store_vector
from models.routines.topics import ALPHA, BETA, GAMMA, TimePatterns
from models.routines.visits import DAYS_PER_WEEK, HOURS_PER_DAY, Visits

MAX_SAMPLE_SUBSCRIBERS = 5_000
# Counts are float32, which is exact far beyond this.
MAX_SAMPLE_RECORDS = 1_000_000
# A cold fit burns in on fewer records, and then continues as a warm start on the whole sample.
MAX_BURN_IN_RECORDS = 50_000
COLD_START_SWEEPS = 200
WARM_START_SWEEPS = 30
# Knuth's 64-bit linear congruential generator, seeded anew for each sweep. Only its top 24 bits are used.
_LCG_MULTIPLIER, _LCG_INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)


@njit(cache=True, nogil=True)
def _resample_topics(  # type: ignore[no-untyped-def]
    starts, location, weekday, hour, topic, state, counts, topic_prior, location_prior, one_hot
):
    """Redraw every record's topic. The tables in `counts` hold n_uk, n_ulk, n_dk, n_tk and n_k."""
    by_subscriber, by_location, by_weekday, by_hour, overall = counts
    alpha, beta, gamma = load_vector(topic_prior, 0), broadcast_scalar(BETA), broadcast_scalar(GAMMA)
    week_prior, day_prior = broadcast_scalar(DAYS_PER_WEEK * GAMMA), broadcast_scalar(HOURS_PER_DAY * GAMMA)
    n_k = load_vector(overall, 0)
    for u in range(len(starts) - 1):
        n_u, total_location_prior = load_vector(by_subscriber, u), load_vector(location_prior, u)
        for i in range(np.uint64(starts[u]), np.uint64(starts[u + 1])):
            location_id, d, t, old = location[i], weekday[i], hour[i], load_vector(one_hot, topic[i])
            n_l, n_d, n_t = (
                load_vector(by_location, location_id) - old,
                load_vector(by_weekday, d) - old,
                load_vector(by_hour, t) - old,
            )
            numerator = (n_l + beta) * (n_u - old + alpha) * ((n_d + gamma) * (n_t + gamma))
            denominator = (
                (n_k - old + week_prior) * (n_k - old + day_prior) * (n_u - old + total_location_prior)
            )
            state = state * _LCG_MULTIPLIER + _LCG_INCREMENT
            drawn, new = sample_categorical(
                numerator / denominator, np.float32(np.int32(state >> np.uint64(40))) * np.float32(2**-24)
            )
            # Most records keep their topic, so branch prediction lets the next record start early.
            if drawn != topic[i]:
                topic[i] = drawn
                n_u, n_k = n_u - old + new, n_k - old + new
                store_vector(by_location, location_id, n_l + new)
                store_vector(by_weekday, d, n_d + new)
                store_vector(by_hour, t, n_t + new)
        store_vector(by_subscriber, u, n_u)
    store_vector(overall, 0, n_k)


@dataclass
class GibbsSampler:
    """The sampler's state: a topic for every record, in the order of the visits' rows."""

    topic_count: int
    topic_assignments: NDArray[np.uint8]
    rng: np.random.Generator
    _records: tuple
    _counts: tuple
    _priors: tuple

    @classmethod
    def from_visits(
        cls, visits: Visits, topic_count: int, seed: int, warm_start: TimePatterns | None = None
    ) -> GibbsSampler:
        """Draw one of `topic_count` initial topics for every record of `visits`, with the random `seed`.

        Drawing from the earlier patterns `warm_start` preserves the topics' order.
        """
        if not 1 <= topic_count <= SIMD_WIDTH:
            raise ValueError(f"topic_count must be from 1 to {SIMD_WIDTH}, not {topic_count}.")
        rng = np.random.default_rng(seed)
        location = np.repeat(visits.row_location, visits.record_count)
        weekday, hour = (
            np.repeat(visits.weekday, visits.record_count),
            np.repeat(visits.hour, visits.record_count),
        )
        subscriber = visits.location_subscriber[location]
        patterns = warm_start or TimePatterns.create_initial(topic_count)
        # Topics are the first axis, since NumPy's reductions are slow along a short last one.
        week = patterns.weekly_probabilities.reshape(-1, topic_count).T
        cumulative = week.take(weekday * HOURS_PER_DAY + hour, axis=1)
        cumulative *= patterns.fold_in(visits).T.take(location, axis=1)
        for index in range(1, topic_count):
            cumulative[index] += cumulative[index - 1]
        topic = (cumulative < rng.random(len(location)) * cumulative[-1]).sum(axis=0, dtype=np.uint8)

        def count_topics(row: NDArray, row_count: int) -> NDArray[np.float32]:
            flat = np.bincount(row.astype(np.int64) * SIMD_WIDTH + topic, minlength=row_count * SIMD_WIDTH)
            return flat.reshape(row_count, SIMD_WIDTH).astype(np.float32)

        counts = (
            count_topics(subscriber, visits.subscriber_count),
            count_topics(location, len(visits.cell)),
            count_topics(weekday, DAYS_PER_WEEK),
            count_topics(hour, HOURS_PER_DAY),
            count_topics(np.zeros_like(hour), 1),
        )
        topic_prior = ALPHA * (
            np.arange(SIMD_WIDTH)[None] < topic_count
        )  # a lane with no topic is never drawn
        location_prior = np.outer(np.diff(visits.location_starts) * BETA, np.ones(SIMD_WIDTH))
        return cls(
            topic_count,
            topic,
            rng,
            (
                compute_group_starts(subscriber, visits.subscriber_count),
                location.astype(np.uint32),
                weekday,
                hour,
            ),
            counts,
            tuple(table.astype(np.float32) for table in (topic_prior, location_prior, np.eye(SIMD_WIDTH))),
        )

    def run_sweep(self) -> None:
        """Redraw each record's topic once."""
        state = np.uint64(self.rng.bit_generator.random_raw())
        starts, location, weekday, hour = self._records
        _resample_topics(
            starts, location, weekday, hour, self.topic_assignments, state, self._counts, *self._priors
        )

    def estimate_patterns(self) -> TimePatterns:
        """Return the paper's ψ for the current topic assignments."""
        weekday, hour = (
            table[:, : self.topic_count].astype(np.float64) + GAMMA for table in self._counts[2:4]
        )
        return TimePatterns(weekday / weekday.sum(axis=0), hour / hour.sum(axis=0))


def fit_patterns(
    visits: Visits, topic_count: int = SIMD_WIDTH, seed: int = 0, warm_start: TimePatterns | None = None
) -> TimePatterns:
    """Return `topic_count` time patterns, averaged over the last ten sweeps on a sample of `visits`.

    `seed` fixes the sample and the chain. With the earlier patterns `warm_start`, fewer sweeps are run.
    """
    sample = _sample_visits(visits, seed)
    if warm_start is None and (record_count := sample.record_count.sum()) > MAX_BURN_IN_RECORDS:
        # Whole subscribers, since topics are told apart by each one's locations.
        subscriber_count = max(int(sample.subscriber_count * MAX_BURN_IN_RECORDS // record_count), 1)
        subscribers = np.random.default_rng(seed).permutation(sample.subscriber_count)[:subscriber_count]
        warm_start = _run_sweeps(sample.select_subscribers(np.sort(subscribers)), topic_count, seed, None)
    return _run_sweeps(sample, topic_count, seed, warm_start)


def _run_sweeps(visits: Visits, topic_count: int, seed: int, warm_start: TimePatterns | None) -> TimePatterns:
    sampler = GibbsSampler.from_visits(visits, topic_count, seed, warm_start)
    sweep_count = COLD_START_SWEEPS if warm_start is None else WARM_START_SWEEPS
    estimates = []
    for sweep_index in range(sweep_count):
        sampler.run_sweep()
        if sweep_index >= sweep_count - 10:
            estimates.append(sampler.estimate_patterns())
    return TimePatterns(
        np.mean([p.weekday for p in estimates], axis=0), np.mean([p.hour for p in estimates], axis=0)
    )


def _sample_visits(visits: Visits, seed: int) -> Visits:
    """Sample at most the paper's 5,000 subscribers, and about `MAX_SAMPLE_RECORDS` records at most."""
    order = np.random.default_rng(seed).permutation(visits.subscriber_count)[:MAX_SAMPLE_SUBSCRIBERS]
    sample = visits.select_subscribers(np.sort(order))
    total_records = sample.record_count.sum()
    if total_records <= MAX_SAMPLE_RECORDS:
        return sample
    return replace(
        sample,
        record_count=np.random.default_rng(seed).binomial(
            sample.record_count, MAX_SAMPLE_RECORDS / total_records
        ),
    )
