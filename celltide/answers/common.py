"""What the answers of every feature share."""

from typing import Any, Literal, NamedTuple, TypedDict

Level = Literal["low", "medium", "high"]


class Stamp(TypedDict):
    """The freshness of an answer: the stream time that it reflects, and whether that is stale."""

    stream_time: str | None
    stale: bool
    stale_reason: str | None


class ActivityHeader(Stamp):
    """``channels`` are those summed into activity. In an answer about many areas, it is their union."""

    channels: list[str]


class Update(NamedTuple):
    """A ``refresh`` gives the new ``origin``; a ``forecast`` or an ``alert`` is the whole answer."""

    event: Literal["refresh", "forecast", "alert"]
    data: Any
