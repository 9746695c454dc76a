"""A request for a mobility table, and the type of its answer."""

import re
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

from celltide.answers import Stamp
from celltide.errors import InvalidArgumentError
from celltide.layout.geographies import DEFAULT_GEOGRAPHY
from celltide.privacy.disclosure import SUPPRESSION_THRESHOLD
from celltide.time_arguments import TimeArgument

MobilityTable = Literal[
    "presence",
    "unmoving",
    "trips",
    "consecutive_trips",
    "modal_residents",
    "active_residents",
    "visitors",
    "relocations",
    "inflows",
    "outflows",
    "distance",
    "metric_by_area",
]
PeriodKind = Literal["hour", "day", "week", "month", "all"]
HomeRule = Literal["last", "commonest"]
TieBreak = Literal["later", "earlier"]
Subset = Literal["all", "active", "new"]
SubscriberMetric = Literal[
    "activity", "calls", "texts", "call_seconds", "bytes", "contacts", "active_days", "distance_km"
]
METRIC_CHOICES = (
    f"{', '.join(get_args(SubscriberMetric))}, or an indicator of docs/indicators.md, such as"
    " radius_of_gyration or any column of `celltide export indicators`."
)
Statistic = Literal["mean", "sum", "median", "std"]

PAIR_TABLES = ("trips", "consecutive_trips", "relocations")
# The internal name of ``metric_by_area`` for an indicator, when it counts only the residents with a value.
INDICATOR_TABLE = "indicator_by_area"
VALUE_COLUMNS = {"distance": "mean_km", "metric_by_area": "value", INDICATOR_TABLE: "value"}
DEFAULT_HOME_DAYS, MAX_LOOKBACK_DAYS, MAX_THRESHOLD = 7, 3660, 10**9
DEFAULT_SUBSET_DAYS, DEFAULT_MIN_ACTIVE_DAYS = 7, 3


class MobilityPeriod(TypedDict):
    """``total`` counts the table's distinct subscribers before suppression, and is None if withheld.

    A ``complete`` period has closed, and the window held every day that the table needs.
    """

    period: str
    total: int | None
    complete: bool
    stored: bool


class Mobility(Stamp):
    """``rows`` have ``period``, then ``area`` or ``origin`` and ``destination``, then ``subscribers``."""

    table: MobilityTable
    geography: str
    periods: list[MobilityPeriod]
    rows: list[dict[str, Any]]


@dataclass(frozen=True)
class MobilityRequest:
    """The mobility `table`, for each `period` in [`start`, `end`) and each area of `geography`.

    Args:
        hours: The local hours whose events count, half-open, such as ``9-17`` or ``20-6``.
        diagonal: Whether to keep the rows whose origin is their destination.
        home_rule: Whether a daily location is the area of the day's last event, or its commonest.
        tie_break: Whether the area that was seen last or first wins a tie for the commonest.
        home_days: The days before a period that decide its active residents' and visitors' homes.
        subset: Whom to count: everyone, or by the `subset_days` before a period's first day, those with no
            event (``new``) or with events on at least `min_active_days` (``active``).
        threshold: Rows with this many subscribers or fewer are withheld.
        weighted: Whether to add the column ``corrected``, which corrects for ownership bias.
        metric: What ``metric_by_area`` measures for each subscriber: a `SubscriberMetric`, or an
            indicator, whose name the query checks.
        statistic: How ``metric_by_area`` summarises it by home area.
        stored_only: Whether to omit the periods that would be computed on demand.
        aggregate_scope: Whether to answer as for an aggregate token: with stored periods, unweighted, and
            under the rules across revisions and periods.
    """

    table: str
    start: TimeArgument | None = None
    end: TimeArgument | None = None
    period: str = "day"
    geography: str = DEFAULT_GEOGRAPHY
    hours: str | None = None
    diagonal: bool = True
    home_rule: str = "last"
    tie_break: str = "later"
    home_days: int = DEFAULT_HOME_DAYS
    subset: str = "all"
    subset_days: int = DEFAULT_SUBSET_DAYS
    min_active_days: int = DEFAULT_MIN_ACTIVE_DAYS
    threshold: int = SUPPRESSION_THRESHOLD
    weighted: bool = False
    metric: str = "activity"
    statistic: str = "mean"
    stored_only: bool = False
    aggregate_scope: bool = False

    def __post_init__(self) -> None:
        choices = {"table": MobilityTable, "period": PeriodKind, "home_rule": HomeRule, "tie_break": TieBreak}
        choices |= {"subset": Subset, "statistic": Statistic}
        for name, literal in choices.items():
            if (value := getattr(self, name)) not in get_args(literal):
                raise InvalidArgumentError(f"{name}={value!r} is not one of {', '.join(get_args(literal))}.")
        limits = {"threshold": (SUPPRESSION_THRESHOLD, MAX_THRESHOLD), "home_days": (1, MAX_LOOKBACK_DAYS)}
        limits["subset_days"] = 1, MAX_LOOKBACK_DAYS
        if self.subset == "active":
            limits["min_active_days"] = 1, self.subset_days
        elif self.min_active_days != DEFAULT_MIN_ACTIVE_DAYS:
            raise InvalidArgumentError(
                f"min_active_days applies to subset=active, not to subset={self.subset}."
            )
        if self.subset == "all" and self.subset_days != DEFAULT_SUBSET_DAYS:
            raise InvalidArgumentError("subset_days needs subset=active or subset=new.")
        for name, (minimum, maximum) in limits.items():
            if not minimum <= (value := getattr(self, name)) <= maximum:
                raise InvalidArgumentError(f"{name}={value} is outside the range {minimum} to {maximum:,}.")
        if self.table != "metric_by_area" and (self.metric, self.statistic) != ("activity", "mean"):
            raise InvalidArgumentError(f"metric and statistic apply to metric_by_area, not to {self.table}.")
        if not self.diagonal and self.table not in PAIR_TABLES:
            raise InvalidArgumentError(f"diagonal applies to {', '.join(PAIR_TABLES)}, not to {self.table}.")
        if self.weighted and self.statistic not in ("mean", "sum"):
            raise InvalidArgumentError(f"weighted needs the statistic mean or sum, not {self.statistic}.")
        self.list_hours()

    @property
    def counted_table(self) -> str:
        """The name under which `table` is counted and suppressed."""
        return self.table if self.metric in get_args(SubscriberMetric) else INDICATOR_TABLE

    def list_hours(self) -> list[int]:
        """Return the local hours that `hours` selects.

        >>> MobilityRequest("presence", hours="22-2").list_hours()
        [22, 23, 0, 1]
        """
        match = re.fullmatch(r"([0-9]{1,2})-([0-9]{1,2})", "0-24" if self.hours is None else str(self.hours))
        if not match or (start := int(match[1])) > 23 or (end := int(match[2])) > 24 or start == end:
            raise InvalidArgumentError(f"hours={self.hours!r} is not a range of hours such as 9-17 or 20-6.")
        return [hour % 24 for hour in range(start, end if start < end else end + 24)]
