"""Forecasts for a range of slots, in any geography and metric.

Within the next day, one area's answer comes from one stored record, and only a range's total and peak need
NumPy. Later slots are computed from the stored distributions.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import groupby
from math import ceil
from typing import Any, NamedTuple, cast
from zoneinfo import ZoneInfo

from celltide import answers
from celltide.errors import InvalidArgumentError, NoDataYet, UnknownArea
from celltide.layout import curves
from celltide.layout.curves import (
    LOWER_STEP,
    PROBABILITY_SCALE,
    CurveSummary,
    CurveTable,
    RecordHeader,
    StoredCurves,
)
from celltide.layout.geographies import DEFAULT_GEOGRAPHY, list_geography_names
from celltide.layout.keyspace import Keyspace
from celltide.reader import ReadSnapshot
from celltide.records import SLOT_S
from celltide.time_arguments import TimeArgument, parse_time, resolve_now

MAX_ENTRY_COUNT = 250_000
_ENTRY_COLUMNS = ("expected", "lower", "upper", "p_low", "p_high")  # what `RECORD_ROW` unpacks


class ForecastRequest(NamedTuple):
    """The arguments of `Client.forecast`, which documents them."""

    start: TimeArgument | None = None
    end: TimeArgument | None = None
    geography: str | None = None
    metric: str = "activity"
    summarize: bool = False

    @property
    def has_range(self) -> bool:
        return self.start is not None or self.end is not None

    @property
    def selects_documents(self) -> bool:
        """Whether the stored nine-horizon documents, of the grid's and the zones' activity, answer it."""
        return (
            not self.has_range and self.geography in (None, DEFAULT_GEOGRAPHY) and self.metric == "activity"
        )


def get_present_slot(snapshot: ReadSnapshot, origin_slot: int) -> int:
    """Return the slot that `now` names in `snapshot`, which is never the closed `origin_slot` or before."""
    return max(int(resolve_now(snapshot.stream_time_s, snapshot.wall_time_s)) // SLOT_S, origin_slot + 1)


def resolve_slots(
    snapshot: ReadSnapshot, origin_slot: int, start: TimeArgument | None, end: TimeArgument | None
) -> range:
    """Return the slots that overlap [`start`, `end`): by default from now, and one slot long.

    Offsets count from the start of the present slot of `snapshot` and `origin_slot`, so `+1h` is six slots.
    """
    timezone, now_s = snapshot.namespace.settings.timezone, get_present_slot(snapshot, origin_slot) * SLOT_S
    start_s = now_s if start is None else parse_time(start, timezone, now_s, "start (--from)")
    end_s = start_s + 1 if end is None else parse_time(end, timezone, now_s, "end (--to)")
    if end_s <= start_s:
        raise InvalidArgumentError(
            f"The range ends at {snapshot.format_time(end_s)}, which is not after its start,"
            f" {snapshot.format_time(start_s)}."
        )
    return range(int(start_s // SLOT_S), ceil(end_s / SLOT_S))


def select_future_slots(snapshot: ReadSnapshot, summary: CurveSummary, slots: range) -> range:
    """Return those of `slots` after the origin of `summary`. Raise if there are none, or one is too late."""
    first_slot, stop_slot = summary["origin_slot"] + 1, summary["stop_slot"]
    if slots.stop <= first_slot or slots.stop > stop_slot:
        times = [
            snapshot.format_time(slot * SLOT_S) for slot in (first_slot, stop_slot, slots.start, slots.stop)
        ]
        advice = " `celltide query track-record` has the past week." if slots.stop <= first_slot else ""
        raise InvalidArgumentError(
            f"Forecasts run from {times[0]} to {times[1]}, and the range is {times[2]} to {times[3]}.{advice}"
        )
    return range(max(slots.start, first_slot), slots.stop)


def resolve_table(
    keyspace: Keyspace, summary: CurveSummary, geography: str | None, metric: str
) -> CurveTable:
    """Return the table of `summary` that holds `geography` and `metric`, or raise the reason."""
    if metric not in curves.METRICS:
        raise InvalidArgumentError(f"There is no metric {metric!r}. Choose from {', '.join(curves.METRICS)}.")
    if metric not in summary["metrics"]:
        raise NoDataYet("No record in the window has both a cell and `bytes`, so bytes are not forecast.")
    name = summary["aliases"].get(geography or "", geography or DEFAULT_GEOGRAPHY)
    if name in summary["area_counts"]:
        return CurveTable(name, metric)
    if name not in (names := list_geography_names(keyspace)):
        raise InvalidArgumentError(f"There is no geography {name!r}. Choose from {', '.join(names)}.")
    raise NoDataYet(
        f"The geography {name!r} has no forecasts. Cells and sites need records with cells, and zones a map."
        " After `celltide load`, run `celltide refresh`."
    )


def locate_area(
    keyspace: Keyspace, summary: CurveSummary, area: str, geography: str | None, metric: str
) -> tuple[CurveTable, int]:
    """Return the table of `summary` that has `area` and `metric`, and the area's index in it.

    Without a `geography`, the grid is searched first, then the zones, cells, sites and loaded geographies.
    """
    for name in [geography] if geography else summary["area_counts"]:
        table = resolve_table(keyspace, summary, name, metric)
        if record := curves.read_record(keyspace, table, area):
            return table, RecordHeader._make(curves.RECORD_HEADER.unpack_from(record)).area_index
    examples = curves.read_area_names(
        keyspace, resolve_table(keyspace, summary, geography, metric).geography
    )[:3]
    scope = f" in the geography {geography!r}" if geography else ""
    raise UnknownArea(
        f"There is no area {area!r}{scope}. Areas here have names such as {', '.join(examples)}.", area
    )


def read_next_day(
    snapshot: ReadSnapshot, area: str, request: ForecastRequest
) -> answers.ForecastRange | None:
    """Answer `request` for `area` with one read of `snapshot`, or return None if that cannot."""
    if not request.has_range or not (summary := snapshot.curve_summary):
        return None
    geography = request.geography or _index_geographies(
        snapshot.namespace, *summary["area_counts"].items()
    ).get(area, DEFAULT_GEOGRAPHY)
    table = CurveTable(summary["aliases"].get(geography, geography), request.metric)
    record = curves.read_record(snapshot.namespace, table, area)
    if not record or len(record) != curves.RECORD_SIZE:  # another size is another layout
        return None
    header = RecordHeader._make(curves.RECORD_HEADER.unpack_from(record))
    slots, first_slot = (
        resolve_slots(snapshot, header.origin_slot, request.start, request.end),
        header.origin_slot + 1,
    )
    if not first_slot < slots.stop <= first_slot + curves.RECORD_SLOT_COUNT:
        return None
    slots = range(max(slots.start, first_slot), slots.stop)
    offset = curves.RECORD_HEADER.size + (slots.start - first_slot) * curves.RECORD_ROW.size
    rows = curves.RECORD_ROW.iter_unpack(record[offset : offset + len(slots) * curves.RECORD_ROW.size])
    answer = _build_answer(snapshot, area, table, header, slots, rows)
    if request.summarize:
        row_slice = slice(slots.start - first_slot, slots.stop - first_slot)
        _add_range_statistics(answer, curves.decode_record(record, row_slice))
    return answer


@lru_cache(maxsize=4)
def _index_geographies(keyspace: Keyspace, *area_counts: tuple[str, int]) -> dict[str, str]:
    """Return the geography in which `locate_area` finds each name. `area_counts` also versions the cache."""
    return {
        area: geography
        for geography, _ in reversed(area_counts)
        for area in curves.read_area_names(keyspace, geography)
    }


def read_ranges(
    snapshot: ReadSnapshot, areas: list[str] | None, request: ForecastRequest, skip_unknown: bool = False
) -> list[answers.ForecastRange]:
    """Answer `request` for each of `areas`, or for a whole geography. It takes several reads.

    With `skip_unknown`, a name that no area has is omitted instead of raising `UnknownArea`.
    """
    from celltide import curve_reader, curve_statistics

    namespace, summary = snapshot.namespace, curves.read_summary(snapshot.namespace)
    origin = summary["origin_slot"]
    slots: Sequence[int] = tuple(origin + horizon for horizon in curve_statistics.HORIZON_SLOT_COUNTS)
    if request.has_range:
        slots = select_future_slots(
            snapshot, summary, resolve_slots(snapshot, origin, request.start, request.end)
        )

    def locate_areas(names: list[str]) -> Iterator[tuple[tuple[CurveTable, int], str]]:
        for name in names:
            try:
                yield locate_area(namespace, summary, name, request.geography, request.metric), name
            except UnknownArea:
                if not skip_unknown:
                    raise

    if areas is None:
        table = resolve_table(namespace, summary, request.geography, request.metric)
        areas = curves.read_area_names(namespace, table.geography)
        locations: Iterable[tuple[tuple[CurveTable, int], str]] = (
            ((table, index), area) for index, area in enumerate(areas)
        )
    else:
        locations = locate_areas(areas)
    if len(areas) * len(slots) > MAX_ENTRY_COUNT:
        raise InvalidArgumentError(
            f"{len(areas):,} areas by {len(slots):,} slots exceed {MAX_ENTRY_COUNT:,} forecasts."
            " Ask for fewer, or use `celltide export forecasts`."
        )
    results: dict[str, answers.ForecastRange] = {}
    located_areas = sorted(set(locations))
    for table, group in groupby(located_areas, lambda located: located[0][0]):
        names_by_index = {index: area for (_, index), area in group}
        stored = curve_reader.read_curves(namespace, summary, table, slots, list(names_by_index))
        scaled = curve_statistics.compute_scaled_columns(stored)
        for column, (index, area) in enumerate(names_by_index.items()):
            area_curve = stored.select_areas([column])
            rows = zip(*(scaled[name][:, column].tolist() for name in _ENTRY_COLUMNS), strict=True)
            header = RecordHeader(
                origin,
                summary["stream_time_s"],
                index,
                summary["provisional_count"],
                curves.uses_markov(summary, table),
                *area_curve.areas[list(RecordHeader._fields[5:])].item(),
            )
            results[area] = _build_answer(snapshot, area, table, header, slots, rows)
            if request.summarize and request.has_range:
                _add_range_statistics(results[area], area_curve)
    return [results[area] for area in areas if area in results]


def round_value(value: float) -> float | None:
    """Return `value` to the six digits that float32 holds, or None for NaN."""
    return float(f"{value:.6g}") if value == value else None


def convert_count(subscribers: float) -> int | None:
    """Return the stored `subscribers` as an integer, or None for the NaN of grid totals."""
    return int(subscribers) if subscribers == subscribers else None


@lru_cache(maxsize=64)
def format_slot_times(timezone: str | None, slots: Sequence[int]) -> tuple[str, ...]:
    """Return the start of each of the hashable epoch `slots` as an ISO time in `timezone`."""
    zone = ZoneInfo(timezone or "UTC")
    return tuple(datetime.fromtimestamp(slot * SLOT_S, zone).isoformat() for slot in slots)


@lru_cache(maxsize=64)
def _build_entry_templates(
    timezone: str | None, slots: Sequence[int], origin_slot: int, provisional_count: int
) -> list[dict[str, Any]]:
    """Copying a dict that has every key is faster than building one."""
    value_names = "level", "p_low", "p_medium", "p_high", "expected", "lower", "upper"
    return [
        {"horizon_minutes": (slot - origin_slot) * SLOT_S // 60, "time": time}
        | dict.fromkeys(value_names)
        | {"provisional": slot - origin_slot <= provisional_count}
        for slot, time in zip(slots, format_slot_times(timezone, slots), strict=True)
    ]


def _build_answer(
    snapshot: ReadSnapshot,
    area: str,
    table: CurveTable,
    header: RecordHeader,
    slots: Sequence[int],
    rows: Iterable[tuple[float, ...]],
) -> answers.ForecastRange:
    timezone, divisor, scale = snapshot.namespace.settings.timezone, header.divisor, PROBABILITY_SCALE
    entries = list(
        map(dict.copy, _build_entry_templates(timezone, slots, header.origin_slot, header.provisional_count))
    )
    for entry, (expected, lower, upper, low, high) in zip(entries, rows, strict=True):
        medium = scale - low - high
        entry["level"] = "low" if low >= medium and low >= high else "medium" if medium >= high else "high"
        entry["p_low"] = low / scale
        entry["p_medium"] = medium / scale
        entry["p_high"] = high / scale
        entry["expected"] = expected / divisor
        entry["lower"] = lower * LOWER_STEP / divisor
        entry["upper"] = upper / divisor
    origin, start, end = format_slot_times(timezone, (header.origin_slot, slots[0], slots[-1] + 1))
    return {
        **snapshot.get_freshness(snapshot.format_time(header.stream_time_s)),
        "area": area,
        "geography": table.geography,
        "metric": table.metric,
        "model": "markov" if header.uses_markov else "default",
        "origin": origin,
        "value": round_value(header.value),
        "subscribers": convert_count(header.subscribers),
        "thresholds": {"low": round_value(header.low), "high": round_value(header.high)},
        "start": start,
        "end": end,
        "forecasts": cast(list[answers.SlotForecast], entries),
    }


def _add_range_statistics(answer: answers.ForecastRange, curve: StoredCurves) -> None:
    from celltide import curve_statistics

    total, peak = (
        {name: round_value(getattr(estimate, name).item()) for name in ("expected", "lower", "upper")}
        for estimate in curve_statistics.estimate_total_and_peak(curve)
    )
    answer["total"] = total
    answer["peak"] = peak | {"time": answer["forecasts"][curve.slots["expected"].argmax()]["time"]}
    if capacity := round_value(curve.areas["capacity"].item()):
        answer["capacity"] = capacity
        answer["p_over_capacity"] = curve_statistics.compute_range_exceedance(curve).item()
        probabilities = curve_statistics.compute_slot_exceedance(curve)[:, 0].tolist()
        for entry, probability in zip(answer["forecasts"], probabilities, strict=True):
            entry["p_over_capacity"] = probability
