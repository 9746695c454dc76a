"""Which mobility tables are stored, when, and the versions that show when one is out of date."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from celltide.layout import clock, erasure, mobility
from celltide.local_calendar import LocalCalendar
from celltide.mobility import DEFAULT_HOME_DAYS
from celltide.namespace import Namespace
from celltide.privacy.mobility import RULES_VERSION
from streams.jobs.mobility.periods import Task, build_task, list_periods
from streams.storage import reference_tables
from streams.storage.snapshot import read_manifests
from streams.storage.stream_time_tracker import read_window
from streams.views.geography import read_geography_version

_COUNTS = ("presence", "unmoving", "modal_residents", "metric_by_area")
_TRIPS = ("trips", "consecutive_trips")
_MOVES = ("relocations", "inflows", "outflows")
_LOOKBACK = ("active_residents", "visitors", "distance")
# This group is computed on demand until its first day is about to expire. A week's or a month's trips cost
# the square of a subscriber's areas, and a late record would revise the lookback tables of eight days.
DEFERRED_GROUP, DEFERRAL_MARGIN_DAYS = "deferred", 7
_LONG_PERIOD_TABLES = {"counts": _COUNTS, "moves": _MOVES, "lookback": _LOOKBACK, DEFERRED_GROUP: _TRIPS}
# By period and group. A group's tables read the same days, so they stop being revised together.
STORED_TABLES: dict[str, Mapping[str, tuple[str, ...]]] = {
    "day": {"counts": (*_COUNTS, *_TRIPS), "moves": _MOVES, DEFERRED_GROUP: _LOOKBACK},
    "week": _LONG_PERIOD_TABLES,
    "month": _LONG_PERIOD_TABLES,
}


class Bundle(NamedTuple):
    """The tables of `group` in a period of `kind`. `data_version` is a digest of what `task` reads."""

    kind: str
    group: str
    data_version: str
    task: Task

    @property
    def id(self) -> str:
        return mobility.build_bundle_id(self.kind, self.group, self.task.period.start_s)

    def is_stored_as(self, info: mobility.BundleInfo | None, versions: tuple[str, str | None]) -> bool:
        """Return whether `info` describes this bundle, at the reference and the survey `versions`."""
        stored_versions = info and (info.data_version, info.reference_version, info.survey_version)
        return stored_versions == (self.data_version, *versions)


def list_bundles(namespace: Namespace, expiry_day: int | None = None) -> list[Bundle]:
    """Return the bundles of the closed periods of `namespace` whose input is wholly in the window.

    Those of `DEFERRED_GROUP` are listed only if they begin before the local `expiry_day`. By default, that is
    `DEFERRAL_MARGIN_DAYS` into the window.
    """
    calendar, manifests = LocalCalendar(namespace.settings.timezone), read_manifests(namespace)
    window, watermark_s = read_window(namespace), clock.read_watermark(namespace)
    expiry_day = window.first_day + DEFERRAL_MARGIN_DAYS if expiry_day is None else expiry_day
    has_positions = "cells" in reference_tables.read_table_versions(namespace)
    day_versions = {
        day: compute_digest(
            [(manifest.day_versions.get(day), manifest.purged_count) for manifest in manifests]
        )
        for day in {day for manifest in manifests for day in manifest.row_counts_by_day if day in window}
    }
    bundles = []
    for kind, groups in STORED_TABLES.items():
        for period in list_periods(calendar, kind, day_versions):
            for group, tables in groups.items() if period.end_s <= watermark_s else ():
                names = [table for table in tables if has_positions or table != "distance"]
                task = build_task(calendar, period, names, DEFAULT_HOME_DAYS, "activity")
                days = task.list_days(calendar)
                if days[0] in window and (group != DEFERRED_GROUP or days[0] < expiry_day):
                    bundles.append(
                        Bundle(kind, group, compute_digest([names, *map(day_versions.get, days)]), task)
                    )
    return bundles


def compute_digest(value: Any) -> str:
    """Return a short digest of the representation of `value`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def read_reference_version(namespace: Namespace) -> str:
    """Return a digest of what decides, in `namespace`, who is counted where, and what is withheld."""
    customers_version = reference_tables.read_table_versions(namespace).get("customers")
    geography_versions = sorted(read_geography_version(namespace).items())
    return compute_digest(
        [geography_versions, customers_version, erasure.count_erased(namespace), RULES_VERSION]
    )
