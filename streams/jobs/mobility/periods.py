"""Local calendar periods, and the range of events that a period's tables need."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from celltide.local_calendar import LocalCalendar, day_to_date
from models.mobility import MAX_STEP_GAP_S

HOUR_S = 3600


class Period(NamedTuple):
    """The events in [`start_s`, `end_s`), within the calendar period that begins at `calendar_start_s`.

    The period before that one begins at `previous_start_s`. All are epoch seconds.
    """

    calendar_start_s: int
    start_s: int
    end_s: int
    previous_start_s: int


class Task(NamedTuple):
    """The `tables` to count in `period`, whose lookback begins at `input_start_s`."""

    period: Period
    tables: list[str]
    input_start_s: int

    def list_days(self, calendar: LocalCalendar) -> range:
        """Return the local days of `calendar` whose events the task reads."""
        return range(calendar.get_day(self.input_start_s), calendar.get_day(self.period.end_s - 1) + 1)


def find_period_bounds(calendar: LocalCalendar, kind: str, time_s: int) -> tuple[int, int]:
    """Return the start and the end of the hour, day, ISO week or month, by `kind`, that holds `time_s`."""
    day = calendar.get_day(time_s)
    date = day_to_date(day)
    if kind == "hour":
        start_s = time_s - (time_s - calendar.get_day_start(day)) % HOUR_S
        return start_s, min(start_s + HOUR_S, calendar.get_day_start(day + 1))
    if kind == "month":
        first_day = day - date.day + 1
        end_day = first_day + 32 - day_to_date(first_day + 31).day
    else:
        first_day, end_day = (day, day + 1) if kind == "day" else (monday := day - date.weekday(), monday + 7)
    return calendar.get_day_start(first_day), calendar.get_day_start(end_day)


def list_periods(calendar: LocalCalendar, kind: str, days: Iterable[int]) -> list[Period]:
    """Return the whole periods of `kind` in `calendar` that overlap the local `days`, in order."""
    periods: list[Period] = []
    for day in sorted(days):
        time_s = max(calendar.get_day_start(day), periods[-1].end_s if periods else 0)
        while time_s < calendar.get_day_start(day + 1):
            start_s, time_s = find_period_bounds(calendar, kind, time_s)
            periods.append(
                Period(start_s, start_s, time_s, find_period_bounds(calendar, kind, start_s - 1)[0])
            )
    return periods


def find_lookback_range(calendar: LocalCalendar, period: Period, day_count: int) -> tuple[int, int]:
    """Return the start and the end of the `day_count` local days before the first day of `period`."""
    day = calendar.get_day(period.start_s)
    return calendar.get_day_start(day - day_count), calendar.get_day_start(day)


def build_task(
    calendar: LocalCalendar, period: Period, tables: Iterable[str], home_days: int, metric: str
) -> Task:
    """Return the task for `tables` in `period`. `home_days` and `metric` are those of the request."""
    lookback_starts_s = {
        **dict.fromkeys(("relocations", "inflows", "outflows"), period.previous_start_s),
        **dict.fromkeys(
            ("active_residents", "visitors"), find_lookback_range(calendar, period, home_days)[0]
        ),
        "distance": period.start_s - MAX_STEP_GAP_S,
        "metric_by_area": period.start_s - MAX_STEP_GAP_S * (metric == "distance_km"),
    }
    tables = list(tables)
    return Task(period, tables, min(lookback_starts_s.get(table, period.start_s) for table in tables))


def join_tasks(tasks: Sequence[Task]) -> Task:
    """Return one task with the tables of all `tasks`, which have the same period."""
    tables = list(dict.fromkeys(table for task in tasks for table in task.tables))
    return Task(tasks[0].period, tables, min(task.input_start_s for task in tasks))
