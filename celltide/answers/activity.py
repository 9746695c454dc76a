"""Answers about measured activity: snapshots, history, shapes, zones and alerts."""

from typing import Any, Literal, TypedDict

from celltide.answers.common import ActivityHeader, Level, Stamp


class Snapshot(ActivityHeader):
    """Every area in one slot, as parallel lists. Past slots are measured, and later ones expected."""

    time: str
    minutes: int
    areas: list[str]
    activity: list[float | None]
    level: list[Level | None]
    subscribers: list[int | None]
    withheld: int


class Slot(TypedDict):
    """A gap in the feed, or a slot withheld for privacy, has only its time."""

    time: str
    activity: float | None
    level: Level | None
    subscribers: int | None


class Window(TypedDict):
    """The Markov chain in one part of the week. Rows are from low, medium and high; None if never seen."""

    window: str
    counts: list[list[float]]
    transitions: list[list[float] | None]
    next_window: list[list[float] | None]
    stationary: list[float]


class History(ActivityHeader):
    """An area's past two days, and its chain, of which ``window`` names the part that holds now."""

    area: str
    slots: list[Slot]
    chain: list[Window]
    window: str
    withheld: int


class Shapes(Stamp):
    """A GeoJSON collection."""

    type: Literal["FeatureCollection"]
    features: list[dict[str, Any]]


Flow = TypedDict("Flow", {"from": str, "to": str, "strength": float, "subscribers": int | None})


class Zones(Shapes, ActivityHeader):
    """Activity and transit zones as GeoJSON, with the interactions between activity zones."""

    flows: list[Flow]
    withheld: int


class Alert(TypedDict):
    """One incident in ``cells`` and their grid ``areas``, centred on ``cell`` (None for totals) in ``area``.

    It spans the slots ``since`` to ``time``, whose numbers are epoch seconds over 600. It is ``provisional``
    while its last slot is open, and ``early`` if it was raised in an open slot. ``activity``, ``expected``
    and ``subscribers`` are the centre's in the last slot; an outage has the subscribers of two hours before.
    """

    area: str
    first_slot: int
    last_slot: int
    kind: Literal["surge", "outage"]
    since: str
    time: str
    active: bool
    activity: float | None
    expected: float | None
    subscribers: int | None
    id: str
    cell: str | None
    cells: list[str]
    areas: list[str]
    state: Literal["provisional", "active", "ended"]
    began: str
    ended: str | None
    early: bool


class Alerts(ActivityHeader):
    """The past day's alerts, latest first."""

    alerts: list[Alert]
