"""Feed quality by local day: volumes, gaps and likely spammers."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from celltide.layout.ledger import read_counters
from celltide.layout.quality import DayQuality
from celltide.local_calendar import LocalCalendar, day_to_date
from celltide.namespace import Namespace
from celltide.records import DAY_S, SLOT_S, SLOTS_PER_DAY
from celltide.status import summarize_record_counters
from models.activity.gaps import MIN_CLOSED_HOURS, find_gaps
from models.activity.local_time import (
    SLOTS_PER_HOUR,
    find_folded_hours,
    get_last_weekend_day,
    get_weekday,
    iter_runs,
    unfold_hours,
)
from streams.jobs.quality.event_stats import EMPTY_EVENT_STATS, merge_shard_stats, update_shard_stats
from streams.jobs.shard_context import Arrays, ShardData, read_saved_state
from streams.storage.snapshot import read_manifests
from streams.storage.stream_time_tracker import read_histogram, read_window
from streams.views.day_summaries import MIN_SPAM_CONTACTS, is_spammer
from streams.views.holidays import find_holidays

# Texts come in bursts, so a small feed can miss a few dozen by chance.
MIN_GAP_RECORDS = 50


def compute_daily_quality(namespace: Namespace) -> dict[int, DayQuality]:
    """Return the current quality of each day of `namespace`, reading the days changed since the job's run."""
    states = (
        update_shard_stats(
            ShardData(namespace, shard_id, manifest), read_saved_state(namespace, "quality", shard_id)
        )
        for shard_id, manifest in enumerate(read_manifests(namespace))
    )
    return build_daily_quality(namespace, states)


def build_daily_quality(namespace: Namespace, shard_states: Iterable[Arrays]) -> dict[int, DayQuality]:
    """Return the quality of each day of `namespace` up to stream time's, including days with no records.

    `shard_states` has the result of `update_shard_stats` for every shard.
    """
    event_stats = merge_shard_stats(namespace, shard_states)
    window, calendar = read_window(namespace), LocalCalendar(namespace.settings.timezone)
    bounds = {"first_day": window.first_day, "last_day": window.last_day}
    counters_by_date = {
        day["date"]: day for day in summarize_record_counters(read_counters(namespace), bounds)["days"]
    }
    dates = [name for name, counters in counters_by_date.items() if counters["counted"]]
    first_day = max(window.first_day, int(np.datetime64(min(dates, default="1970"), "D").astype(int)))
    days = dict(_compute_delivery_stats(namespace, calendar, first_day))
    for day, row in days.items():
        zero_counters = {"counted": 0, "duplicate": 0, "conflicts": 0, "refusals": {}}
        row |= counters_by_date.get(row["date"], zero_counters) | EMPTY_EVENT_STATS | event_stats.get(day, {})
    return days


def _compute_delivery_stats(
    namespace: Namespace, calendar: LocalCalendar, first_day: int
) -> Iterator[tuple[int, DayQuality]]:
    """Yield each day's gaps and volume from the slot histogram. `first` and `last` have slot resolution."""
    window, (slots, counts) = read_window(namespace), read_histogram(namespace)
    in_window = (slots >= calendar.get_day_start(window.first_day) // SLOT_S) & (
        slots <= window.stream_time // SLOT_S
    )
    if not in_window.any():
        return
    records = np.bincount(slots[in_window] - slots[in_window][0], counts[in_window])
    starts_s = (slots[in_window][0] + np.arange(len(records))) * SLOT_S
    # Where midnight splits a slot, as in Nepal, the first and last slots go to the days of their records.
    for index, day in ((0, first_day), (-1, calendar.get_day(window.stream_time))):
        if 0 < calendar.get_day_start(day) - starts_s[index] < SLOT_S:
            starts_s[index] = calendar.get_day_start(day)
    days, seconds_of_day = np.divmod(calendar.to_local_seconds(starts_s), DAY_S)
    unfold_hours(records, find_folded_hours(records, calendar.to_local_seconds(starts_s) // SLOT_S))
    weekend, day_range = namespace.settings.weekend_days, range(days[0], days[-1] + 1)
    # A holiday is compared with the weekend's last day, so its low volume is no loss of records.
    is_holiday = np.isin(day_range, list(find_holidays(namespace.settings.country, day_range)))
    weekdays = np.where(is_holiday, get_last_weekend_day(weekend), get_weekday(np.array(day_range)))
    gaps = _find_feed_gaps(records, days, seconds_of_day // 3600, weekdays, weekend)
    ratios = _compute_volume_ratios(records, days, seconds_of_day // SLOT_S, np.isin(weekdays, weekend))
    for run in iter_runs(days):
        day, starts, missing = int(days[run.start]), starts_s[run], gaps[run]
        nonempty_starts = starts[records[run] > 0]
        yield (
            day,
            {
                "date": day_to_date(day).isoformat(),
                "first": calendar.format_time(nonempty_starts[0]) if len(nonempty_starts) else None,
                "last": calendar.format_time(nonempty_starts[-1]) if len(nonempty_starts) else None,
                "gaps": [
                    [
                        calendar.format_time(starts[part.start]),
                        calendar.format_time(starts[part.stop - 1] + SLOT_S),
                    ]
                    for part in iter_runs(missing)
                    if missing[part.start]
                ],
                "gap_minutes": int(missing.sum()) * SLOT_S // 60,
                "share_of_usual": ratios.get(day),
            },
        )


def _find_feed_gaps(
    records: np.ndarray, days: np.ndarray, hours: np.ndarray, weekdays: np.ndarray, weekend: tuple[int, ...]
) -> np.ndarray:
    """Extend each detected gap to its run of empty slots, except for the hours that are usually idle.

    `records`, `days` and `hours` give each slot's record count, local day and local hour. `weekdays` has
    an entry for each day.
    """
    gaps, rows = find_gaps(records), days - days[0]
    hourly_counts = np.full((rows[-1] + 1, 24), np.nan)
    hourly_counts[rows, hours] = 0
    np.add.at(hourly_counts, (rows, hours), records)
    for run in iter_runs(records > 0):
        if not gaps[run].any():
            continue
        other_counts = hourly_counts.copy()
        other_counts[rows[run], hours[run]] = np.nan
        run_rows, row_index = np.unique(rows[run], return_inverse=True)
        profiles = np.array(
            [_estimate_hourly_counts(other_counts, weekdays, row, weekend) for row in run_rows]
        )
        expected = profiles[row_index, hours[run]] / SLOTS_PER_HOUR
        is_whole_day = len(expected) >= SLOTS_PER_DAY
        # An hour that no other day covers is unknown, and an overnight run is then no evidence of a gap.
        expected[np.isnan(expected)] = 0 if len(run_rows) > 1 and not is_whole_day else np.inf
        gaps[run] = (expected > 0) & (is_whole_day or expected.sum() >= MIN_GAP_RECORDS)
    return gaps


def _estimate_hourly_counts(
    hourly_counts: np.ndarray, weekdays: np.ndarray, row: int, weekend: tuple[int, ...]
) -> np.ndarray:
    """Return the usual counts, of shape (24,), of day `row` in `hourly_counts` (days, 24; NaN if unknown)."""

    def compute_median(is_selected: np.ndarray) -> np.ndarray:
        return np.ma.median(np.ma.masked_invalid(hourly_counts[is_selected]), axis=0).filled(np.nan)

    is_weekend = np.isin(weekdays, weekend)
    usual, overall = compute_median(is_weekend == is_weekend[row]), compute_median(weekdays >= 0)
    if is_weekend[row] and np.count_nonzero(overall == 0) >= MIN_CLOSED_HOURS:
        # An office may close on either weekend day, so only the same weekday is evidence.
        return np.nan_to_num(compute_median(weekdays == weekdays[row]))
    return np.where(np.isnan(usual), overall, usual)


def _compute_volume_ratios(
    records: np.ndarray, days: np.ndarray, slots_of_day: np.ndarray, is_weekend: np.ndarray
) -> dict[int, float]:
    """Divide each day's record count by the median of nearby days of its type, over the same slots.

    This detects the loss of some switches, which leaves no slot empty. `is_weekend` has an entry for each
    day.
    """
    table = np.full((days[-1] - days[0] + 1, SLOTS_PER_DAY), np.nan)
    table[days - days[0], slots_of_day] = records
    ratios = {}
    for index, row in enumerate(table):
        has_slot = ~np.isnan(row)
        nearby_days = np.flatnonzero(abs(np.arange(len(table)) - index) <= 28)
        others = nearby_days[(is_weekend[nearby_days] == is_weekend[index]) & (nearby_days != index)]
        sums = table[others][:, has_slot].sum(axis=1)
        if (sums > 0).any():
            ratios[int(days[0]) + index] = round(float(row[has_slot].sum() / np.median(sums[sums > 0])), 3)
    return ratios


def find_spammers(sides: pl.DataFrame) -> pl.DataFrame:
    """Return the likely spammers in `sides`, one day's frame from `iter_event_frames`."""
    candidates = (
        sides.filter("outgoing").group_by("subscriber").len().filter(pl.col("len") >= MIN_SPAM_CONTACTS)
    )
    contact = pl.col("contact")
    return (
        sides.filter(pl.col("subscriber").is_in(candidates["subscriber"].implode()), contact != 0)
        .group_by("subscriber")
        .agg(
            contacted=contact.filter("outgoing").n_unique(),
            contacted_by=contact.filter(~pl.col("outgoing")).n_unique(),
        )
        .filter(is_spammer(pl.col("contacted"), pl.col("contacted_by")))
    )
