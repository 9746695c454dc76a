"""Holidays and known events: times that are foreseen, and are kept out of the usual profile.

A holiday is forecast as the weekend's last day, with a wider interval. An event multiplies the forecast of
its areas by the *uplift*, actual over baseline activity, of the earlier events with its name in each area.
Failing those it takes the uplift of any event there, and failing that only widens the interval. While an
event lasts, its own slots take over.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from models.activity.distribution import EPSILON
from models.activity.local_time import SLOTS_PER_DAY

HOLIDAY_DISPERSION = 0.06
# The added dispersion of an event with no precedent, and of one whose uplift is known.
NEW_EVENT_DISPERSION, KNOWN_EVENT_DISPERSION = 1.0, 0.08
ONGOING_HALF_LIFE_SLOTS = 3.0


@dataclass(frozen=True, eq=False)
class KnownEvent:
    """An event called `name`, in the local slots [`start`, `stop`), at the distinct indices `areas`.

    `areas` is None for an event that covers every area.
    """

    name: str
    start: int
    stop: int
    areas: np.ndarray | None = None

    def contains_slots(self, local_slots: np.ndarray) -> np.ndarray:
        """Return a mask of the `local_slots` that lie within the event."""
        return (local_slots >= self.start) & (local_slots < self.stop)


@dataclass(frozen=True)
class SpecialDays:
    """The past and future `holidays`, as local days since 1970-01-01, and `events`."""

    holidays: frozenset[int] = frozenset()
    events: tuple[KnownEvent, ...] = ()

    def widen_holidays(self, dispersion: np.ndarray, horizons: np.ndarray, targets: np.ndarray) -> None:
        """Increase `dispersion` (`horizons`, origins, areas) where the local slots `targets` are holidays."""
        days = targets // SLOTS_PER_DAY
        if holidays := self.holidays.intersection(range(days.min(), days.max() + 1)):
            # The shorter the horizon, the more of a holiday's deviation has been observed.
            added = HOLIDAY_DISPERSION * np.isin(days, list(holidays)) * (1 - 0.5 ** (horizons[:, None] / 24))
            dispersion += added[..., None]


NO_SPECIAL_DAYS = SpecialDays()


@dataclass
class _EventSlots:
    """The slots of one event that were observed today."""

    rows: list[int] = field(default_factory=list)
    values: list[np.ndarray] = field(default_factory=list)  # actual and baseline, (2, the event's areas)


class EventUplifts:
    """The uplifts of `events` in `area_count` areas."""

    STATE_FIELDS = ("_pooled_sums", "_name_sums")

    def __init__(self, events: tuple[KnownEvent, ...], area_count: int) -> None:
        self._events, self._all_areas = events, np.arange(area_count)
        self._starts, self._stops = np.array([(e.start, e.stop) for e in events], np.int64).reshape(-1, 2).T
        # Actual and baseline activity summed over the finished days: of all events, and by name, where the
        # columns are the areas that the name's events cover.
        self._pooled_sums = np.zeros((2, area_count), np.float32)
        areas_by_name: dict[str, list[np.ndarray]] = {}
        for event in events:
            areas_by_name.setdefault(event.name, []).append(self._get_areas(event))
        self._name_areas = {name: np.unique(np.concatenate(areas)) for name, areas in areas_by_name.items()}
        self._name_sums = {name: np.zeros((2, len(a)), np.float32) for name, a in self._name_areas.items()}
        self._today: dict[KnownEvent, _EventSlots] = {}

    def extract_slots(
        self, activity: np.ndarray, baseline: np.ndarray, local_slots: np.ndarray, first_row: int
    ) -> np.ndarray:
        """Record the event slots of `activity`, and return it with NaN in their positions.

        `activity` and `baseline` have shape (slots, areas), at `local_slots`. `baseline` is zero for an area
        with no profile. `first_row` is the first slot's row in the recent history.
        """
        events = list(self._iter_overlapping_events(local_slots))
        remainder = activity.astype(np.float32) if events else activity
        for event in events:
            areas, slots = self._get_areas(event), self._today.setdefault(event, _EventSlots())
            for row in np.flatnonzero(event.contains_slots(local_slots)).tolist():
                values = np.stack([activity[row, areas], baseline[row, areas]])
                slots.rows.append(first_row + row)
                slots.values.append(np.where(np.isfinite(values[0]) & (values[1] > 0), values, 0))
                # An area with no profile has nothing else to forecast from.
                remainder[row, areas[values[1] > 0]] = np.nan
        return remainder

    def finalize_day(self) -> None:
        """Add the day's event slots to the precedents."""
        for event, slots in self._today.items():
            sums = np.sum(slots.values, axis=0)
            self._pooled_sums[:, self._get_areas(event)] += sums
            self._name_sums[event.name][:, self._get_name_columns(event)] += sums
        self._today.clear()

    def apply_uplifts(
        self,
        mean: np.ndarray,
        dispersion: np.ndarray,
        origins: np.ndarray,
        targets: np.ndarray,
        event_size: np.ndarray,
    ) -> None:
        """Scale `mean` and widen `dispersion` for the events, in place. Both are (horizons, origins, areas).

        `origins` are rows of the recent history, `targets` (horizons, origins) are local slots, and
        `event_size` has shape (areas,). Where events overlap, the largest uplift counts.
        """
        events = list(self._iter_overlapping_events(targets))
        if not events:
            return
        uplifts, added_dispersion = np.zeros((2, *mean.shape), np.float32)
        for event in events:
            areas = self._get_areas(event)
            uplift, extra = self._estimate_uplift(event, origins, event_size[areas])
            horizon, origin = np.nonzero(event.contains_slots(targets))
            index = horizon[:, None], origin[:, None], areas
            uplifts[index] = np.maximum(uplifts[index], uplift[origin])
            added_dispersion[index] = np.maximum(added_dispersion[index], extra[origin])
        np.multiply(mean, uplifts, out=mean, where=added_dispersion > 0)
        dispersion += added_dispersion

    def _estimate_uplift(
        self, event: KnownEvent, origins: np.ndarray, event_size: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `event`'s uplift and added dispersion, each of shape (`origins`, its areas)."""
        # Each source of evidence is the prior of the next, with the weight of a few events.
        prior, shape = 3 * event_size + EPSILON, (len(origins), len(event_size))
        uplift, uncertainty = np.ones(shape, np.float32), np.ones(shape, np.float32)
        evidence = [
            (self._pooled_sums[:, self._get_areas(event)], 0.5),
            (self._name_sums[event.name][:, self._get_name_columns(event)], 1.0),
        ]
        if slots := self._today.get(event):
            age = origins[:, None] - np.array(slots.rows)
            kernels = 0.5 ** (np.abs(age) / ONGOING_HALF_LIFE_SLOTS) * (age >= 0)
            evidence.append((kernels.astype(np.float32) @ np.stack(slots.values, axis=1), 1.0))
        for (actual, baseline), relevance in evidence:
            uplift = (actual + prior * uplift) / (baseline + prior)
            uncertainty = uncertainty * (1 - relevance * baseline / (baseline + prior))
        return uplift, KNOWN_EVENT_DISPERSION + uncertainty * NEW_EVENT_DISPERSION

    def _iter_overlapping_events(self, local_slots: np.ndarray) -> Iterator[KnownEvent]:
        if self._events:
            overlaps = (self._starts <= local_slots.max()) & (self._stops > local_slots.min())
            for index in np.flatnonzero(overlaps):
                if self._events[index].contains_slots(local_slots).any():
                    yield self._events[index]

    def _get_areas(self, event: KnownEvent) -> np.ndarray:
        return self._all_areas if event.areas is None else event.areas

    def _get_name_columns(self, event: KnownEvent) -> np.ndarray:
        return np.searchsorted(self._name_areas[event.name], self._get_areas(event))
