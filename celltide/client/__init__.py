"""Answers from a store, for Python programs, ``celltide query`` and the HTTP API.

For example, `Client(store="redis://localhost").forecast("5161")["forecasts"][0]["level"]` may be "high".
"""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from celltide import answers
from celltide.client.activity_methods import ActivityMethods
from celltide.client.forecast_methods import ForecastMethods
from celltide.client.subscriber_methods import SubscriberMethods
from celltide.errors import NoDataYet
from celltide.layout import activity
from celltide.mobility import Mobility, MobilityRequest, MobilityTable
from celltide.reader import SnapshotReader
from celltide.settings import Settings, load_settings
from celltide.shadowing import require_unshadowed

if TYPE_CHECKING:
    from celltide.dataframes import DataFrameClient


class Client(ForecastMethods, ActivityMethods, SubscriberMethods):
    """A reader of the store of `settings`, or else of `flags`, then `CELLTIDE_*`, then `celltide.toml`.

    `clock` gives the wall time in epoch seconds, for staleness. The caller can read the store, so only the
    population and mobility tables are suppressed.
    The client is thread-safe. Methods raise `UnknownArea`,
    `UnknownSubscriber`, `NoDataYet` or `StoreUnreachable`.
    """

    def __init__(
        self, settings: Settings | None = None, *, clock: Callable[[], float] = time.time, **flags: Any
    ) -> None:
        self.reader = SnapshotReader(settings or load_settings(**flags), clock)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.reader.close()

    @property
    def tables(self) -> DataFrameClient:
        """The same answers as Polars data frames."""
        from celltide.dataframes import DataFrameClient

        return DataFrameClient(self)

    def mobility(self, table: MobilityTable, *, serialize_rows: bool = False, **options: Any) -> Mobility:
        """Return the suppressed mobility `table`, such as presence, trips or relocations, by period and area.

        `options` are the fields of `celltide.mobility.MobilityRequest`, such as `start`, `end`, `period` and
        `geography`. A period that is not stored is computed from the window's history, in this process.
        `serialize_rows` gives the rows as an `orjson.Fragment`, which is faster to write as JSON.
        """
        require_unshadowed("models", "streams")
        from streams.jobs.mobility.answers import build_answer

        return build_answer(self.reader.read_snapshot(), MobilityRequest(table, **options), serialize_rows)

    def status(self) -> dict[str, Any]:
        """Return what `celltide status` shows, with the forecasts' `accuracy` and the `unknown_cells`."""
        from celltide.status import read_status

        snapshot = self.reader.read_snapshot()
        try:
            summary = activity.read_summary(snapshot.namespace)
        except NoDataYet:
            summary = {}
        return {
            **read_status(snapshot.namespace),
            **snapshot.get_feed_freshness(),
            "timezone": snapshot.namespace.settings.timezone,
            "weekend": snapshot.namespace.settings.weekend.split(","),
            "accuracy": summary.get("accuracy", []),
            "unknown_cells": summary.get("unknown_cells"),
        }

    def updates(self, areas: Iterable[str | int] = ()) -> Iterator[answers.Update]:
        """Yield each refresh, the new forecasts of `areas`, and each new alert, blocking in between."""
        from celltide.updates import POLL_INTERVAL_S, UpdatePoller

        poller = UpdatePoller(self, [str(area) for area in areas])
        while True:
            yield from poller.poll()
            time.sleep(POLL_INTERVAL_S)
