"""Geographies, every area at one time, congestion, and the forecasts' track record."""

from typing import Annotated

from fastapi import Query

from celltide import answers
from celltide.privacy import forecasts as suppression
from celltide.privacy.suppression import keep_unchanged
from celltide.time_arguments import TIME_HELP
from celltide.web.parameters import EndQuery, GeographyQuery, MetricQuery, StartQuery
from celltide.web.routing import RequestContext, declare_route


@declare_route(
    "GET", "/geographies", scope="aggregate", suppress=keep_unchanged, response_model=answers.Geographies
)
def get_geographies(context: RequestContext) -> answers.Geographies:
    """The geographies and metrics that have forecasts, the present slot, and the times that are covered."""
    return context.client.geographies()


@declare_route(
    "GET",
    "/geographies/{name}",
    scope="aggregate",
    suppress=suppression.suppress_shapes,
    response_model=answers.Shapes,
)
def get_shapes(context: RequestContext, name: str) -> answers.Shapes:
    """The shapes of one geography's areas, as GeoJSON."""
    return context.client.areas(geography=name)


@declare_route(
    "GET",
    "/map",
    scope="aggregate",
    suppress=suppression.suppress_area_values,
    response_model=answers.AreaValues,
)
def get_map(
    context: RequestContext,
    time: Annotated[str, Query(description=TIME_HELP)] = "now",
    geography: GeographyQuery = None,
    metric: MetricQuery = "activity",
) -> answers.AreaValues:
    """Every area's value at one time, from a week ago to a week ahead."""
    return context.client.map(time, geography=geography, metric=metric)


@declare_route(
    "GET",
    "/congestion",
    scope="aggregate",
    suppress=suppression.suppress_congestion,
    response_model=answers.Congestion,
)
def get_congestion(
    context: RequestContext,
    start: StartQuery = None,
    end: EndQuery = None,
    metric: Annotated[
        str | None, Query(description="activity or bytes. By default, that of the capacities.")
    ] = None,
) -> answers.Congestion:
    """Cells ranked by the probability of exceeding their capacity in any slot of a range."""
    return context.client.congestion(start, end, metric=metric)


@declare_route(
    "GET",
    "/track-record/{area:path}",
    scope="aggregate",
    suppress=suppression.suppress_track_record,
    response_model=answers.TrackRecord,
)
def get_track_record(
    context: RequestContext, area: str, geography: GeographyQuery = None, metric: MetricQuery = "activity"
) -> answers.TrackRecord:
    """One area's past week, the forecasts that were published for it, and their scores."""
    return context.client.track_record(area, geography=geography, metric=metric)
