"""The mobility tables, which are suppressed for every scope."""

from typing import Annotated

from fastapi import Query

from celltide import mobility
from celltide.layout.geographies import DEFAULT_GEOGRAPHY
from celltide.privacy.disclosure import SUPPRESSION_THRESHOLD
from celltide.privacy.suppression import keep_unchanged
from celltide.web.parameters import EndQuery, StartQuery
from celltide.web.routing import RequestContext, declare_route


@declare_route(
    "GET", "/mobility/{table}", scope="aggregate", suppress=keep_unchanged, response_model=mobility.Mobility
)
def get_mobility(
    context: RequestContext,
    table: mobility.MobilityTable,
    start: StartQuery = None,
    end: EndQuery = None,
    period: mobility.PeriodKind = "day",
    geography: str = DEFAULT_GEOGRAPHY,
    hours: Annotated[str | None, Query(description="Local hours, such as 9-17 or 20-6.")] = None,
    diagonal: Annotated[bool, Query(description="Keep the rows whose origin is their destination.")] = True,
    home_rule: mobility.HomeRule = "last",
    tie_break: mobility.TieBreak = "later",
    home_days: int = mobility.DEFAULT_HOME_DAYS,
    subset: mobility.Subset = "all",
    subset_days: int = mobility.DEFAULT_SUBSET_DAYS,
    min_active_days: int = mobility.DEFAULT_MIN_ACTIVE_DAYS,
    threshold: int = SUPPRESSION_THRESHOLD,
    weighted: bool = False,
    metric: Annotated[str, Query(description=mobility.METRIC_CHOICES)] = "activity",
    statistic: mobility.Statistic = "mean",
    stored_only: Annotated[bool, Query(description="Omit the periods that are computed on demand.")] = False,
) -> mobility.Mobility:
    """Presence, trips, relocations and other counts of subscribers, by period and area. The aggregate scope
    gets only stored periods, unweighted, and no revision that changes a count by 15 or fewer.
    """
    return context.client.mobility(
        table,
        start=start,
        end=end,
        period=period,
        geography=geography,
        hours=hours,
        diagonal=diagonal,
        home_rule=home_rule,
        home_days=home_days,
        tie_break=tie_break,
        subset=subset,
        subset_days=subset_days,
        min_active_days=min_active_days,
        threshold=threshold,
        weighted=weighted,
        metric=metric,
        statistic=statistic,
        stored_only=stored_only,
        aggregate_scope=context.scope == "aggregate",
        serialize_rows=True,
    )
