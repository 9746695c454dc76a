"""The types of answers: plain dictionaries, the same from ``Client``, ``query --json`` and the HTTP API.

Times are ISO 8601 with the network's offset. ``subscribers`` is a lower bound on the distinct subscribers
behind a figure, and None for grid totals.
"""

from celltide.answers.activity import Alert, Alerts, Flow, History, Shapes, Slot, Snapshot, Window, Zones
from celltide.answers.common import ActivityHeader, Level, Stamp, Update
from celltide.answers.forecasts import (
    AreaValues,
    CongestedCell,
    Congestion,
    Forecast,
    ForecastRange,
    Forecasts,
    ForecastScore,
    Geographies,
    Horizon,
    Nowcast,
    OpenSlot,
    PastForecast,
    PastSlot,
    SlotForecast,
    TrackRecord,
)
from celltide.answers.subscribers import (
    AbsenceReason,
    Demographics,
    Friend,
    Friends,
    Population,
    PopulationTable,
    Profile,
    Routine,
    Segment,
    SegmentCount,
)

__all__ = [
    "AbsenceReason",
    "ActivityHeader",
    "Alert",
    "Alerts",
    "AreaValues",
    "CongestedCell",
    "Congestion",
    "Demographics",
    "Flow",
    "Forecast",
    "ForecastRange",
    "ForecastScore",
    "Forecasts",
    "Friend",
    "Friends",
    "Geographies",
    "History",
    "Horizon",
    "Level",
    "Nowcast",
    "OpenSlot",
    "PastForecast",
    "PastSlot",
    "Population",
    "PopulationTable",
    "Profile",
    "Routine",
    "Segment",
    "SegmentCount",
    "Shapes",
    "Slot",
    "SlotForecast",
    "Snapshot",
    "Stamp",
    "TrackRecord",
    "Update",
    "Window",
    "Zones",
]
