"""The forecast models as of the start of a recent day, from which a refit replays only the later slots.

It is written by each fit on the whole window, in the transaction that publishes that fit, so normally once a
day. It holds sums by cell and no pseudonym. An erasure deletes it with all other model state.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from celltide.layout.curves import CurveTable
from celltide.layout.model_state import ModelState
from celltide.store import Transaction
from celltide.store.serialization import deserialize_arrays, serialize_arrays
from models.activity.levels import LevelThresholds
from models.activity.special_days import SpecialDays
from streams.jobs.activity.day_summary import DaySummaries
from streams.jobs.activity.hierarchy import AreaHierarchy
from streams.jobs.activity.model_set import ActivityModelSet, FittedThresholds
from streams.jobs.activity.series import ActivitySeries, load_area_map
from streams.views.activity import ActivityView

if TYPE_CHECKING:
    from streams.jobs.activity.zoning import Zoning

JOB_NAME = "activity"
# Increment it when a model's `STATE_FIELDS` or formulas change within a release.
STATE_VERSION = 3


@dataclass(frozen=True)
class ActivityCheckpoint:
    """The models before the epoch `slot`, with the thresholds and `zone_features` of `fitted_slots`.

    `day_digests` identifies the activity of each earlier local day.
    """

    slot: int
    fitted_slots: range
    zone_features: list[dict[str, Any]] | None
    day_digests: dict[int, str]
    structure_digest: str
    history_digest: str
    arrays: dict[str, np.ndarray]

    def restore_series(self, view: ActivityView) -> ActivitySeries:
        """Return the series of `view`. Its next `sync_with_view` reads the saved days that have changed."""
        if area_map := load_area_map(view.namespace):
            area_map.import_shares(self.arrays)
        outdated_days = {
            day for day, digest in self.day_digests.items() if view.compute_day_digest(day) != digest
        }
        return ActivitySeries(
            view.namespace, view, area_map, DaySummaries.decode_days(self.arrays), outdated_days
        )

    def restore_zones(self, hierarchy: AreaHierarchy) -> Zoning | None:
        """Give `hierarchy` the saved zones, and return them. Return None if there is no map."""
        if self.zone_features is None:
            return None
        from streams.jobs.activity.zoning import restore_zoning

        zoning = restore_zoning(hierarchy.bottom.series, self.zone_features)
        hierarchy.set_zones(zoning.zone_names, zoning.membership)
        return zoning

    def decode_thresholds(self) -> FittedThresholds:
        """Return the thresholds that were fitted on `fitted_slots`."""
        by_table = {
            CurveTable(*name.split(":")[1:]): LevelThresholds(*pair)
            for name, pair in self.arrays.items()
            if name.startswith("thresholds:")
        }
        zone_means = self.arrays.get("zone_thresholds")
        return FittedThresholds(by_table, None if zone_means is None else LevelThresholds(*zone_means))

    def has_same_structure(self, hierarchy: AreaHierarchy, special_days: SpecialDays) -> bool:
        """Return whether the arrays suit the series of `hierarchy` and `special_days`."""
        return self.structure_digest == _compute_structure_digest(hierarchy, special_days)

    def has_same_history(self, series: ActivitySeries) -> bool:
        """Return whether the slots of `series` before `slot` are those that the models learned."""
        return self.history_digest == _compute_history_digest(series, self.slot)


def encode_checkpoint(
    models: ActivityModelSet, slot: int, special_days: SpecialDays, table_versions: object
) -> bytes:
    """Encode `models`, which have learned the slots before `slot`, the first of a local day.

    They were built from `special_days` and the reference tables of `table_versions`.
    """
    series = models.hierarchy.bottom.series
    thresholds = {":".join(("thresholds", *table)): pair for table, pair in models.thresholds.items()}
    if models.zone_levels:
        thresholds["zone_thresholds"] = models.zone_levels.thresholds
    arrays = {name: np.stack([pair.low, pair.high]) for name, pair in thresholds.items()}
    digests = _compute_structure_digest(models.hierarchy, special_days), _compute_history_digest(series, slot)
    days = _list_earlier_days(series, slot)
    return encode_state(models, slot, days, table_versions, arrays | models.export_state(slot), digests)


def encode_state(
    models: ActivityModelSet,
    slot: int,
    days: list[int],
    table_versions: object,
    arrays: dict[str, np.ndarray],
    digests: tuple[str, str] = ("", ""),
) -> bytes:
    """Encode `arrays` for the epoch `slot`, with the zones and the map of `models` and its local `days`.

    `table_versions` identifies the reference tables. `digests` are those of the structure and the history.
    """
    series = models.hierarchy.bottom.series
    header = {
        "configuration": _compute_configuration_digest(series.view, table_versions),
        "slot": slot,
        "fitted_slots": (series.slots.start, series.slots.stop),
        "zone_features": models.zoning.features if models.zoning else None,
        "day_digests": [(day, series.view.compute_day_digest(day)) for day in days],
        "structure": digests[0],
        "history": digests[1],
    }
    return serialize_arrays(
        {"header": np.frombuffer(orjson.dumps(header), np.uint8)}
        | series.summaries.encode_days(days)
        | (series.area_map.export_shares() if series.area_map else {})
        | arrays
    )


def write_checkpoint(view: ActivityView, transaction: Transaction, payload: bytes, index: int = 0) -> None:
    """Make `transaction` store `payload` as state `index` in the namespace of `view`. Empty deletes it."""
    ModelState(view.namespace, JOB_NAME).write_shard_state(transaction, index, payload)


def read_checkpoint(view: ActivityView, table_versions: object, index: int = 0) -> ActivityCheckpoint | None:
    """Return state `index` in the namespace of `view`, if it has the same settings and `table_versions`."""
    if not (payload := ModelState(view.namespace, JOB_NAME).read_shard_state(index)):
        return None
    header: Mapping[str, Any] = orjson.loads(deserialize_arrays(payload, ("header",))["header"].tobytes())
    if header["configuration"] != _compute_configuration_digest(view, table_versions):
        return None
    return ActivityCheckpoint(
        header["slot"],
        range(*header["fitted_slots"]),
        header["zone_features"],
        dict(header["day_digests"]),
        header["structure"],
        header["history"],
        deserialize_arrays(payload),
    )


def _list_earlier_days(series: ActivitySeries, slot: int) -> list[int]:
    stop_day = series.get_slot_day(slot)
    return [day for day in series.summaries.by_day if day < stop_day]


def _compute_digest(*values: Any) -> str:
    payload = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_SORT_KEYS)
    return blake2b(payload, digest_size=16).hexdigest()


def _compute_configuration_digest(view: ActivityView, table_versions: object) -> str:
    settings = view.namespace.settings
    return _compute_digest(
        (STATE_VERSION, version("celltide")),
        (settings.levels, settings.channels, settings.forecaster, settings.weekend_days, settings.country),
        table_versions,
        view.purged_counts,
    )


def _compute_structure_digest(hierarchy: AreaHierarchy, special_days: SpecialDays) -> str:
    bottom = hierarchy.bottom
    return _compute_digest(
        (bottom.cell_names, bottom.square_names, bottom.metrics, bottom.channels),
        (bottom.get_channel_mask().tobytes().hex(), bottom.series.areas.channel_mask.tobytes().hex()),
        {name: areas for name, areas in hierarchy.area_names.items() if name != "zone"},
        special_days.events,
    )


def _compute_history_digest(series: ActivitySeries, stop_slot: int) -> str:
    days = _list_earlier_days(series, stop_slot)
    return _compute_digest(
        series.slots.start,
        [(day, series.view.compute_day_digest(day)) for day in days],
        series.describe_irregular_slots(stop_slot),
    )
