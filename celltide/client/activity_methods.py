"""The methods of `Client` that read measured activity, areas, zones and alerts."""

from datetime import datetime
from typing import Any, cast

from celltide import answers
from celltide.layout import activity, activity_history
from celltide.layout import alerts as alert_layout
from celltide.layout import zones as zone_layout
from celltide.layout.geographies import DEFAULT_GEOGRAPHY
from celltide.reader import ReadSnapshot, SnapshotReader


class ActivityMethods:
    """Activity, shapes, zones and alerts, from `reader`."""

    reader: SnapshotReader

    def area_at(self, latitude: float, longitude: float) -> str:
        """Return the name of the area that covers `latitude` and `longitude`, in degrees."""
        return self.reader.read_consistently(
            lambda snapshot: activity.find_area_at(
                snapshot.namespace, latitude, longitude, snapshot.read_withheld_area_names()
            )
        )

    def activity(self, minutes: int = 0) -> answers.Snapshot:
        """Return every area's activity `minutes` after the last closed slot: zero, negative or a horizon."""

        def read_answer(snapshot: ReadSnapshot) -> answers.Snapshot:
            slot = activity_history.read_snapshot(snapshot.namespace, minutes, snapshot.is_aggregate_scope)
            levels = cast(list[answers.Level | None], [*activity.LEVELS, None])
            values = slot["activity"].astype(float).round(4).tolist()
            return {
                **_get_activity_header(snapshot),
                "time": slot["time"],
                "minutes": minutes,
                "areas": activity.read_area_names(snapshot.namespace),
                "activity": [value if value == value else None for value in values],
                "level": [levels[level] for level in slot["level"].tolist()],
                "subscribers": [
                    int(count) if count == count else None for count in slot["subscribers"].tolist()
                ],
                "withheld": 0,
            }

        return self.reader.read_consistently(read_answer)

    def history(self, area: str | int) -> answers.History:
        """Return the past two days of `area`, and the transitions between its levels."""

        def read_answer(snapshot: ReadSnapshot) -> answers.History:
            summary = activity.read_summary(snapshot.namespace)
            origin = datetime.fromisoformat(summary["origin"])
            is_weekend = origin.weekday() in snapshot.namespace.settings.weekend_days
            return {
                **snapshot.get_freshness(summary["stream_time"]),
                "area": str(area),
                "channels": activity.read_forecast(snapshot.namespace, str(area)).get(
                    "channels", summary["channels"]
                ),
                "slots": cast(
                    list[answers.Slot],
                    activity_history.read_history(snapshot.namespace, str(area), snapshot.is_aggregate_scope),
                ),
                "chain": cast(
                    list[answers.Window],
                    activity_history.read_markov_chain(
                        snapshot.namespace, str(area), snapshot.is_aggregate_scope
                    ),
                ),
                "window": summary["windows"][4 * is_weekend + origin.hour // 6],
                "withheld": 0,
            }

        return self.reader.read_consistently(read_answer)

    def areas(self, *, geography: str = DEFAULT_GEOGRAPHY) -> answers.Shapes:
        """Return the areas of `geography` that have a shape, as GeoJSON."""
        if geography != DEFAULT_GEOGRAPHY:
            from celltide.area_queries import read_shapes

            return self.reader.read_consistently(lambda snapshot: read_shapes(snapshot, geography))

        def read_answer(snapshot: ReadSnapshot) -> answers.Shapes:
            features = snapshot.read_grid_shapes()
            return {"type": "FeatureCollection", "features": features, **get_activity_freshness(snapshot)}

        return self.reader.read_consistently(read_answer)

    def zones(self) -> answers.Zones:
        """Return the activity and transit zones as GeoJSON, busiest first, with the flows between them."""

        def read_answer(snapshot: ReadSnapshot) -> Any:
            zones = zone_layout.read_zones(snapshot.namespace, snapshot.is_aggregate_scope) | {
                "flows": zone_layout.read_flows(snapshot.namespace, snapshot.is_aggregate_scope),
                "withheld": 0,
            }
            return {**_get_activity_header(snapshot), **zones}

        return self.reader.read_consistently(read_answer)

    def alerts(self) -> answers.Alerts:
        """Return the past day's surges and outages."""

        def read_answer(snapshot: ReadSnapshot) -> Any:
            return {**_get_activity_header(snapshot), "alerts": alert_layout.read_alerts(snapshot.namespace)}

        return self.reader.read_consistently(read_answer)


def get_activity_freshness(snapshot: ReadSnapshot) -> answers.Stamp:
    return snapshot.get_freshness(activity.read_summary(snapshot.namespace)["stream_time"])


def _get_activity_header(snapshot: ReadSnapshot) -> answers.ActivityHeader:
    summary = activity.read_summary(snapshot.namespace)
    return {**snapshot.get_freshness(summary["stream_time"]), "channels": summary["channels"]}
