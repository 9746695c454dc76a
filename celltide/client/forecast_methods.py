"""The methods of `Client` that read forecasts."""

from collections.abc import Iterable
from typing import Any

import orjson

from celltide import answers
from celltide.answer_source import BoundingBox
from celltide.client.activity_methods import get_activity_freshness
from celltide.client.horizon_map import find_geographies, find_map
from celltide.errors import InvalidArgumentError, UnknownArea
from celltide.forecast_queries import ForecastRequest, locate_area, read_next_day, read_ranges
from celltide.layout import activity, curves, nowcasts
from celltide.layout import zones as zone_layout
from celltide.layout.geographies import DEFAULT_GEOGRAPHY
from celltide.reader import ReadSnapshot, SnapshotReader
from celltide.time_arguments import TimeArgument


class ForecastMethods:
    """Forecasts, nowcasts, maps, congestion and the track record, from `reader`."""

    reader: SnapshotReader

    def forecast(
        self,
        area: str | int,
        *,
        start: TimeArgument | None = None,
        end: TimeArgument | None = None,
        geography: str | None = None,
        metric: str = "activity",
        summarize: bool = False,
    ) -> Any:
        """Return the forecast of `metric` in `area`, for each slot in [`start`, `end`) or at nine horizons.

        `start` defaults to now, and `end` to the end of its slot. Without a `geography`, the name is looked
        up in the grid, then among the zones, cells, sites and loaded geographies. `summarize` adds a range's
        total, peak and probability of exceeding capacity.

        The result is an `answers.Forecast` for the grid's or a zone's activity with no range, and otherwise
        an `answers.ForecastRange`.
        """
        snapshot, name = self.reader.get_cached_snapshot(), str(area)
        request = ForecastRequest(start, end, geography, metric, summarize)
        if request.selects_documents and (document := activity.find_forecast_json(snapshot.namespace, name)):
            answer = orjson.loads(document)
            answer.update(snapshot.get_freshness(answer["stream_time"]))
            return answer
        return read_next_day(snapshot, name, request) or self.reader.read_consistently(
            lambda snapshot: _read_forecasts(snapshot, name, request)[0]
        )

    def forecasts(
        self,
        areas: Iterable[str | int] | None = None,
        *,
        zone: str | None = None,
        bbox: BoundingBox | None = None,
        start: TimeArgument | None = None,
        end: TimeArgument | None = None,
        geography: str | None = None,
        metric: str = "activity",
        summarize: bool = False,
    ) -> answers.Forecasts:
        """Return the forecasts of `areas`, of the areas in `zone`, and of those that intersect `bbox`.

        `areas` may also name zones. `bbox` is west, south, east, north.
        With none of those, return every area's in `geography`. `start`, `end`, `metric` and `summarize` are
        as for `forecast`.
        """
        requested_names = (
            [areas] if isinstance(areas, str) else [str(area) for area in (() if areas is None else areas)]
        )
        if bbox and not (len(bbox) == 4 and bbox[0] <= bbox[2] and bbox[1] <= bbox[3]):
            raise InvalidArgumentError("A bounding box is west, south, east, north, in that order.")

        request = ForecastRequest(start, end, geography, metric, summarize)
        if (zone is not None or bbox) and geography not in (None, DEFAULT_GEOGRAPHY):
            raise InvalidArgumentError(f"`zone` and `bbox` select areas of the grid, not of {geography!r}.")

        def read_answer(snapshot: ReadSnapshot) -> tuple[ReadSnapshot, answers.Stamp, list[Any], int]:
            namespace, freshness = snapshot.namespace, get_activity_freshness(snapshot)
            selected_names = requested_names + (_read_zone_areas(snapshot, zone) if zone is not None else [])
            if bbox:
                withheld_names = snapshot.read_withheld_area_names()
                selected_names += [
                    name
                    for name in activity.find_areas_in_bbox(namespace, *bbox)
                    if name not in withheld_names
                ]
            names = (
                None
                if areas is None and zone is None and bbox is None
                else list(dict.fromkeys(selected_names))
            )
            # The aggregate scope must not tell an unknown name from a withheld area.
            skip_unknown, results = snapshot.is_aggregate_scope, list[Any]()
            if request.selects_documents:
                names = activity.read_area_names(namespace) if names is None else names
                for name, text in zip(
                    names, activity.read_area_forecasts_json(namespace, names), strict=True
                ):
                    text = text or activity.find_forecast_json(namespace, name)
                    results += [text] if text else _read_forecasts(snapshot, name, request, skip_unknown)
            else:
                results += read_ranges(snapshot, names, request, skip_unknown)
            return snapshot, freshness, results, len(names or results) - len(results)

        snapshot, freshness, results, unknown_count = self.reader.read_consistently(read_answer)
        rows = (orjson.loads(result) if isinstance(result, bytes) else result for result in results)
        forecasts = [row | snapshot.get_freshness(row["stream_time"]) for row in rows]
        return {**freshness, "areas": forecasts, "withheld": unknown_count}

    def nowcast(
        self, area: str | int, *, geography: str | None = None, metric: str = "activity"
    ) -> answers.Nowcast:
        """Return `metric` so far in each open slot of `area` in `geography`, and its expected total."""

        def read_answer(snapshot: ReadSnapshot) -> answers.Nowcast:
            namespace = snapshot.namespace
            table, index = locate_area(
                namespace, curves.read_summary(namespace), str(area), geography, metric
            )
            stream_time_s, slots = nowcasts.read_nowcast(namespace, table, index)
            freshness = snapshot.get_freshness(snapshot.format_time(stream_time_s))
            return {
                **freshness,
                "area": str(area),
                "geography": table.geography,
                "metric": metric,
                "slots": slots,
            }

        return self.reader.read_consistently(read_answer)

    def geographies(self) -> answers.Geographies:
        """Return the geographies and metrics that have forecasts, the present slot, and the times covered."""
        from celltide.area_queries import read_geographies

        return self.reader.read_consistently(
            lambda snapshot: find_geographies(snapshot) or read_geographies(snapshot)
        )

    def map(
        self, time: TimeArgument = "now", *, geography: str | None = None, metric: str = "activity"
    ) -> answers.AreaValues:
        """Return `metric` in every area of `geography` at `time`, from a week ago to a week ahead."""
        from celltide.area_queries import read_map

        return self.reader.read_consistently(
            lambda snapshot: (
                find_map(snapshot, time, geography, metric) or read_map(snapshot, time, geography, metric)
            )
        )

    def congestion(
        self, start: TimeArgument | None = None, end: TimeArgument | None = None, *, metric: str | None = None
    ) -> answers.Congestion:
        """Rank the cells by the probability that `metric` exceeds their capacity in [`start`, `end`).

        `metric` defaults to the unit of the capacities, and the answer names it.
        """
        from celltide.area_queries import read_congestion

        return self.reader.read_consistently(lambda snapshot: read_congestion(snapshot, start, end, metric))

    def track_record(
        self, area: str | int, *, geography: str | None = None, metric: str = "activity"
    ) -> answers.TrackRecord:
        """Return the past week of `metric` in `area` of `geography`, beside its published forecasts."""
        from celltide.area_queries import read_track_record

        return self.reader.read_consistently(
            lambda snapshot: read_track_record(snapshot, str(area), geography, metric)
        )


def _read_forecasts(
    snapshot: ReadSnapshot, area: str, request: ForecastRequest, skip_unknown: bool = False
) -> list[answers.ForecastRange]:
    """Return the forecast of `area` from the curves, or with `skip_unknown` none for an unknown name."""
    if not request.selects_documents or curves.find_summary(snapshot.namespace):
        return read_ranges(snapshot, [area], request, skip_unknown)
    if not skip_unknown:
        raise activity.build_unknown_area_error(snapshot.namespace, area)
    return []


def _read_zone_areas(snapshot: ReadSnapshot, zone: str) -> list[str]:
    zones = {
        feature["id"]: feature["properties"]
        for feature in zone_layout.read_zones(snapshot.namespace)["features"]
    }
    if zone not in zones:
        raise UnknownArea(f"There is no zone {zone!r}. `celltide query zones` lists them.")
    return zones[zone]["areas"]
