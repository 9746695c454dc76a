"""Answers about forecasts: ranges, maps, congestion, nowcasts and the track record."""

from typing import Any, Literal, NotRequired, TypedDict

from celltide.answers.common import ActivityHeader, Level, Stamp


class Horizon(TypedDict):
    """One slot ahead. ``lower`` and ``upper`` bound an 80% interval around the ``expected`` activity."""

    horizon_minutes: int
    time: str
    level: Level
    p_low: float
    p_medium: float
    p_high: float
    expected: float | None
    lower: float | None
    upper: float | None


class Forecast(ActivityHeader):
    """``origin`` starts the last closed slot, which had this ``activity`` and ``level``."""

    area: str
    origin: str
    model: str
    thresholds: dict[str, float | None]
    activity: float | None
    level: Level | None
    subscribers: int | None
    next_level: Level | None
    next_level_minutes: float | None
    within_window: Any
    next_window: Any
    forecasts: list[Horizon]


class SlotForecast(Horizon):
    """A ``provisional`` slot is open, and includes its partial counts."""

    provisional: bool
    p_over_capacity: NotRequired[float]


class ForecastRange(Stamp):
    """The slots in [``start``, ``end``). ``origin`` starts the last closed slot, which had this ``value``.

    A summarized range has the ``expected`` value and the 80% interval of its ``total`` and its ``peak``, with
    the ``time`` of its busiest slot. For a cell with a ``capacity``, ``p_over_capacity`` is the
    probability that the ``metric`` exceeds it in any slot.
    """

    area: str
    geography: str
    metric: str
    model: str
    origin: str
    value: float | None
    subscribers: int | None
    thresholds: dict[str, float | None]
    start: str
    end: str
    forecasts: list[SlotForecast]
    total: NotRequired[dict[str, float | None]]
    peak: NotRequired[dict[str, Any]]
    capacity: NotRequired[float]
    p_over_capacity: NotRequired[float]


class Forecasts(Stamp):
    """Forecasts from one origin. ``withheld`` counts the areas left out for privacy."""

    areas: list[Forecast] | list[ForecastRange]
    withheld: int


class Geographies(Stamp):
    """Slots from ``start`` through ``origin`` are measured, and later ones before ``end`` are forecast.

    ``now`` starts the present slot. Cells have capacities in ``capacity_metrics``, the default first.
    """

    geographies: list[str]
    metrics: list[str]
    capacity_metrics: list[str]
    start: str
    origin: str
    now: str
    end: str


class AreaValues(Stamp):
    """Every area of a geography in one slot, as parallel lists. A measured slot has no interval."""

    geography: str
    metric: str
    time: str
    basis: Literal["measured", "provisional", "forecast"]
    areas: list[str]
    value: list[float | None]
    lower: list[float | None]
    upper: list[float | None]
    level: list[Level | None]
    p_over_capacity: list[float | None]
    subscribers: list[int | None]
    withheld: int


class CongestedCell(TypedDict):
    """The cell's busiest slot is at ``time``. ``utilisation`` is its ``expected`` load over ``capacity``."""

    area: str
    p_over_capacity: float
    capacity: float | None
    expected: float | None
    utilisation: float
    time: str
    subscribers: int | None


class Congestion(Stamp):
    """The cells that have a capacity, by the probability of exceeding it in [``start``, ``end``).

    ``metric`` is the capacities' unit. ``note`` says how it was chosen, if the cells table does not state it.
    """

    metric: str
    note: str | None
    start: str
    end: str
    cells: list[CongestedCell]
    withheld: int


class PastSlot(TypedDict):
    """A gap in the feed, or a slot withheld for privacy, has no ``value``."""

    time: str
    value: float | None
    subscribers: int | None


class PastForecast(TypedDict):
    """The forecast for ``time`` that was current ``lead_minutes`` before it.

    It was made from ``origin``, the last closed slot then, which had these ``subscribers``.
    """

    time: str
    lead_minutes: int
    horizon_minutes: int
    origin: str
    expected: float | None
    lower: float | None
    upper: float | None
    actual: float | None
    subscribers: int | None


class ForecastScore(TypedDict):
    """``relative_error`` is over the mean actual value, and ``coverage`` is that of the 80% interval."""

    lead_minutes: int
    forecast_count: int
    mean_absolute_error: float | None
    relative_error: float | None
    bias: float | None
    coverage: float | None


class TrackRecord(Stamp):
    """An area's past week, the forecasts that were published for each whole hour of it, and their scores."""

    area: str
    geography: str
    metric: str
    slots: list[PastSlot]
    forecasts: list[PastForecast]
    scores: list[ForecastScore]
    withheld: int


class OpenSlot(TypedDict):
    """``observed`` has arrived, which is about ``completeness`` of the slot. ``expected`` is its total."""

    time: str
    observed: float
    expected: float
    completeness: float


class Nowcast(Stamp):
    """An area's open slots, oldest first. They are provisional, and a worker updates them every second."""

    area: str
    geography: str
    metric: str
    slots: list[OpenSlot]
