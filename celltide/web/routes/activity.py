"""Forecasts, activity, zones and alerts."""

from typing import Annotated, Any, get_args

import orjson
from fastapi import Query, Response

from celltide import answers
from celltide.errors import InvalidArgumentError
from celltide.layout.geographies import DEFAULT_GEOGRAPHY
from celltide.privacy import disclosure, suppression
from celltide.web.parameters import EndQuery, GeographyQuery, MetricQuery, StartQuery
from celltide.web.routing import RequestContext, declare_route

MAX_AREA_COUNT = 1000
COORDINATE_PATTERN = r"-?[0-9]{1,3}(\.[0-9]+)?"

AreasQuery = Annotated[
    list[str],
    Query(default_factory=list, max_length=MAX_AREA_COUNT, description="An area or zone. Repeatable."),
]

# By query parameter: the keyword of `Client.forecast`, and the annotation that describes it.
FORECAST_PARAMETERS: dict[str, tuple[str, Any]] = {
    "from": ("start", StartQuery),
    "to": ("end", EndQuery),
    "geography": ("geography", GeographyQuery),
    "metric": ("metric", MetricQuery),
}


def _read_cached_forecast(context: RequestContext) -> Response | None:
    """The cache holds no zones, so an area's own subscriber count decides."""
    if context.request.scope["query_string"]:
        return None
    text = context.request.app.state.cache.get(context.request.path_params["area"])
    if text and (
        context.scope == "subscriber" or disclosure.is_disclosable(orjson.loads(text)["subscribers"])
    ):
        return Response(text, media_type="application/json")
    return None


# Parameters are read from the request, not declared, since FastAPI's checks would cost more than the answer.
@declare_route(
    "GET",
    "/forecasts/{area:path}",
    scope="aggregate",
    suppress=suppression.suppress_forecast,
    read_cache=_read_cached_forecast,
    response_model=answers.Forecast | answers.ForecastRange,
    openapi_extra={
        "parameters": [
            {"name": "area", "in": "path", "required": True, "schema": {"type": "string"}},
            *(
                {
                    "name": name,
                    "in": "query",
                    "description": get_args(annotation)[1].description,
                    "schema": {"type": "string"},
                }
                for name, (_, annotation) in FORECAST_PARAMETERS.items()
            ),
        ]
    },
)
def get_forecast(context: RequestContext) -> answers.Forecast | answers.ForecastRange:
    """One area's forecast: at nine horizons, or for each slot of a range, with its total and peak."""
    query = context.request.query_params
    options: dict[str, Any] = {
        keyword: query[name] for name, (keyword, _) in FORECAST_PARAMETERS.items() if query.get(name)
    }
    return context.client.forecast(
        context.request.path_params["area"], **(options and options | {"summarize": True})
    )


@declare_route(
    "GET",
    "/forecasts",
    scope="aggregate",
    suppress=suppression.suppress_forecasts,
    response_model=answers.Forecasts,
)
def get_forecasts(
    context: RequestContext,
    area: AreasQuery,
    zone: Annotated[str | None, Query(description="Adds this zone's areas.")] = None,
    bbox: Annotated[
        str | None,
        Query(
            pattern=f"^({COORDINATE_PATTERN},){{3}}{COORDINATE_PATTERN}$", description="west,south,east,north"
        ),
    ] = None,
    latitude: Annotated[float | None, Query(ge=-90, le=90, description="Adds the area at a point.")] = None,
    longitude: Annotated[float | None, Query(ge=-180, le=180)] = None,
    start: StartQuery = None,
    end: EndQuery = None,
    geography: GeographyQuery = None,
    metric: MetricQuery = "activity",
    summarize: Annotated[bool, Query(description="Adds each range's total and peak.")] = False,
) -> answers.Forecasts:
    """Many forecasts from one origin: by name, zone, bounding box or point. With none, every area's."""
    client = context.client
    if latitude is not None and longitude is not None:
        if geography not in (None, DEFAULT_GEOGRAPHY):
            raise InvalidArgumentError(f"A point selects an area of the grid, not of {geography!r}.")
        area = [*area, client.area_at(latitude, longitude)]
    elif latitude is not None or longitude is not None:
        raise InvalidArgumentError("A point needs both latitude and longitude.")
    if zone is not None and context.scope == "aggregate":  # the list would reveal a withheld zone's areas
        disclosed_zones = suppression.suppress_zones(
            client.reader.get_cached_snapshot().namespace, client.zones()
        )
        if zone not in {feature["id"] for feature in disclosed_zones["features"]}:
            raise disclosure.SuppressedError("No zone that may be shown has this name.")
    bounds: Any = bbox and tuple(map(float, bbox.split(",")))
    return client.forecasts(
        area or None,
        zone=zone,
        bbox=bounds,
        start=start,
        end=end,
        geography=geography,
        metric=metric,
        summarize=summarize,
    )


@declare_route(
    "GET",
    "/activity",
    scope="aggregate",
    suppress=suppression.suppress_snapshot,
    response_model=answers.Snapshot,
)
def get_activity(
    context: RequestContext,
    minutes: Annotated[int, Query(description="0 is now, negative the past, positive a horizon.")] = 0,
) -> answers.Snapshot:
    """Every area's activity and level at one time, from two days ago to a day ahead."""
    return context.client.activity(minutes)


@declare_route(
    "GET",
    "/activity/{area:path}",
    scope="aggregate",
    suppress=suppression.suppress_history,
    response_model=answers.History,
)
def get_history(context: RequestContext, area: str) -> answers.History:
    """One area's past two days, and the transitions between its levels."""
    return context.client.history(area)


@declare_route(
    "GET", "/areas", scope="aggregate", suppress=suppression.keep_unchanged, response_model=answers.Shapes
)
def get_areas(context: RequestContext) -> answers.Shapes:
    """The areas' shapes, as GeoJSON."""
    return context.client.areas()


@declare_route(
    "GET", "/zones", scope="aggregate", suppress=suppression.suppress_zones, response_model=answers.Zones
)
def get_zones(context: RequestContext) -> answers.Zones:
    """Activity and transit zones as GeoJSON, with the flows between them."""
    return context.client.zones()


@declare_route(
    "GET", "/alerts", scope="aggregate", suppress=suppression.suppress_alerts, response_model=answers.Alerts
)
def get_alerts(context: RequestContext) -> answers.Alerts:
    """The past day's surges and outages."""
    return context.client.alerts()
