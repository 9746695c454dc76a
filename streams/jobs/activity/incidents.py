"""Published alerts. Anomalies of one kind that are adjacent in space and time are one incident."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from celltide.layout import activity as layout
from celltide.layout import alerts as alert_layout
from celltide.local_calendar import LocalCalendar
from celltide.namespace import Namespace
from celltide.privacy.disclosure import is_disclosable
from celltide.records import SLOT_S, SLOTS_PER_DAY
from celltide.store import Transaction

# An incident continues across one normal slot.
MAX_SLOT_STEP = 2


@dataclass(frozen=True)
class Detection:
    """An anomaly of `kind` during [`start_s`, `end_s`), in `cell` or, for grid totals, in `area` alone.

    `area` is the cell's area on the grid. `activity`, `expected` and `subscribers` are those of the slot that
    holds its end. `is_early` marks one that an open slot proved.
    """

    kind: str
    cell: str | None
    area: str
    start_s: int
    end_s: int
    activity: float
    expected: float
    subscribers: int | None
    is_early: bool = False

    @property
    def slot(self) -> int:
        return (self.end_s - 1) // SLOT_S


class IncidentTracker:
    """The past day's incidents, loaded from `namespace` unless `cold`."""

    def __init__(self, namespace: Namespace, cold: bool) -> None:
        self._namespace, self._calendar = namespace, LocalCalendar(namespace.settings.timezone)
        self._incidents: list[dict[str, Any]] = [] if cold else alert_layout.read_alerts(namespace)
        for incident in self._incidents:
            incident["start_s"] = int(datetime.fromisoformat(incident["began"]).timestamp())
            incident["end_s"] = (
                int(datetime.fromisoformat(incident["ended"]).timestamp())
                if incident["ended"]
                else (incident["last_slot"] + 1) * SLOT_S
            )

    def truncate_from_slot(self, slot: int) -> None:
        """Discard the anomalies from `slot` on, which are about to be detected again in the closed slots.

        An early detection cannot be repeated from those, so its incident stays.
        """
        self._incidents = [item for item in self._incidents if item["early"] or item["first_slot"] < slot]
        for incident in self._incidents:
            if not incident["early"] and incident["last_slot"] >= slot:
                incident["last_slot"], incident["end_s"] = slot - 1, slot * SLOT_S

    def apply_erasure(self) -> None:
        """Discard the incidents that an erased subscriber may have caused, or that may describe one.

        Those that the remaining records support are detected again, as far back as a refit forecasts.
        """
        self._incidents = [
            item for item in self._incidents if not item["early"] and is_disclosable(item["subscribers"])
        ]

    def add_detections(
        self, detections: Iterable[Detection], get_neighbours: Callable[[Detection], Collection[str]]
    ) -> bool:
        """Start, extend or merge incidents. Return whether one is new, or has a new cell or slot.

        `get_neighbours` gives the names of the cells, or else the areas, that adjoin a detection's own.
        """
        has_changed = False
        # Within a slot the largest deviation goes first, so that it names the incident.
        for detection in sorted(
            detections, key=lambda item: (item.slot, -abs(item.activity - item.expected))
        ):
            member_field, name = ("cells", detection.cell) if detection.cell else ("areas", detection.area)
            concurrent = [
                incident
                for incident in self._incidents
                if incident["kind"] == detection.kind
                and incident["first_slot"] - MAX_SLOT_STEP
                <= detection.slot
                <= incident["last_slot"] + MAX_SLOT_STEP
            ]
            names = {name, *get_neighbours(detection)} if concurrent else set()
            adjacent = [incident for incident in concurrent if not names.isdisjoint(incident[member_field])]
            incident = self._merge_incidents(adjacent) if adjacent else self._start_incident(detection)
            has_changed |= len(adjacent) != 1 or name not in incident[member_field]
            has_changed |= detection.slot > incident["last_slot"]
            self._extend_incident(incident, detection)
        return has_changed

    def _start_incident(self, detection: Detection) -> dict[str, Any]:
        incident: dict[str, Any] = {
            "id": f"{detection.kind}-{detection.start_s // SLOT_S}-{detection.cell or detection.area}",
            "kind": detection.kind,
            "area": None,
            "cells": [],
            "areas": [],
            "first_slot": detection.start_s // SLOT_S,
            "last_slot": detection.slot,
            "start_s": detection.start_s,
            "end_s": detection.end_s,
            "early": detection.is_early,
        }
        self._incidents.append(incident)
        return incident

    def _merge_incidents(self, incidents: list[dict[str, Any]]) -> dict[str, Any]:
        """Merge `incidents` into the one that was raised first, and return it."""
        first, *others = incidents
        for other in others:
            self._incidents.remove(other)
            for field in ("cells", "areas"):
                first[field] = list(dict.fromkeys(first[field] + other[field]))
            for field, select in (("first_slot", min), ("start_s", min), ("last_slot", max), ("end_s", max)):
                first[field] = select(first[field], other[field])
        return first

    def _extend_incident(self, incident: dict[str, Any], detection: Detection) -> None:
        for field, name in (("cells", detection.cell), ("areas", detection.area)):
            if name and name not in incident[field]:
                incident[field].append(name)
        if detection.start_s // SLOT_S < incident["first_slot"]:
            incident["first_slot"], incident["start_s"] = detection.start_s // SLOT_S, detection.start_s
        is_same_source = (detection.cell, detection.area) == (incident.get("cell"), incident["area"])
        if (
            incident["area"] is None
            or detection.slot > incident["last_slot"]
            or (detection.slot == incident["last_slot"] and is_same_source)
        ):
            # Once an outage is two hours old, nobody was seen two hours before its latest slot.
            keeps_subscribers = detection.kind == "outage" and is_same_source
            incident |= {
                "area": detection.area,
                "cell": detection.cell,
                "activity": float(f"{detection.activity:.6g}"),
                "expected": float(f"{detection.expected:.6g}"),
                "subscribers": incident["subscribers"] if keeps_subscribers else detection.subscribers,
            }
        incident["last_slot"] = max(incident["last_slot"], detection.slot)
        incident["end_s"] = max(incident["end_s"], detection.end_s)

    def write_alerts(self, transaction: Transaction, origin: int) -> int:
        """Write the incidents of the day up to the closed slot `origin`. Return how many are active."""
        self._incidents = [item for item in self._incidents if item["last_slot"] > origin - SLOTS_PER_DAY]
        for incident in self._incidents:
            is_active = incident["last_slot"] >= origin
            incident |= {
                "since": layout.format_slot_time(self._namespace, incident["first_slot"]),
                "time": layout.format_slot_time(self._namespace, incident["last_slot"]),
                "began": self._calendar.format_time(incident["start_s"]),
                "ended": None if is_active else self._calendar.format_time(incident["end_s"]),
                "active": is_active,
                "state": "provisional"
                if incident["last_slot"] > origin
                else "active"
                if is_active
                else "ended",
            }
        alerts = [
            {name: value for name, value in incident.items() if name not in ("start_s", "end_s")}
            for incident in sorted(self._incidents, key=lambda item: item["last_slot"])
        ]
        alert_layout.replace_alerts(self._namespace, transaction, alerts)
        return sum(alert["active"] for alert in alerts)
