"""Archiving forecasts from the store before they are replaced, so that only published ones are scored."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import pairwise

import numpy as np

from celltide import curve_reader, curve_statistics
from celltide.layout import curves
from celltide.layout import track_record as layout
from celltide.layout.chunked_rows import list_chunks
from celltide.layout.curves import CurveSummary, CurveTable
from celltide.layout.track_record import TrackEntry
from celltide.namespace import Namespace
from celltide.privacy.disclosure import compute_disclosure_mask
from celltide.store import Transaction


def archive_forecasts(namespace: Namespace, transaction: Transaction, summary: CurveSummary) -> None:
    """Archive what `namespace` has published, which `transaction` replaces with the curves of `summary`.

    Entries expire with the actuals. After an erasure, the forecasts of small counts are removed, since they
    cannot be recomputed without the erased subscriber.
    """
    previous = curves.find_summary(namespace)
    if previous is None:
        return
    has_erasure = summary["erased_count"] != previous["erased_count"]
    for table in set(curves.list_tables(previous)).intersection(curves.list_tables(summary)):
        stored_index = layout.read_index(namespace, table)
        forecasts, names_json = _read_superseded_forecasts(namespace, table, previous, summary)
        new_prefixes = {entry.prefix for entry in forecasts}
        retained = [
            entry
            for entry in stored_index
            if entry.slot >= summary["first_slot"] and entry.prefix not in new_prefixes
        ]
        index = [*retained, *forecasts]
        if has_erasure:
            for entry in retained:
                chunks = list_chunks(entry.area_count)
                forecasts[entry] = layout.read_forecasts(namespace, table, [entry], chunks)[0]
            for rows in forecasts.values():
                rows[~compute_disclosure_mask(rows["subscribers"])] = np.nan, np.nan, np.nan, 0
        if forecasts or len(retained) < len(stored_index):
            layout.write_entries(namespace, transaction, table, index, forecasts, names_json)


def iter_superseded_slots(previous: CurveSummary, summary: CurveSummary) -> Iterator[tuple[int, int]]:
    """Yield each `(lead, slot)` for which the curves of `previous` were the last ones `lead` slots ahead.

    `summary` describes their successors. A slot goes under the longest lead that its horizon reaches. Leads
    count from the last provisional slot, since the curves have seen its partial counts.
    """
    origin, next_origin = (item["origin_slot"] + item["provisional_count"] for item in (previous, summary))
    for lead, next_lead in pairwise((*layout.LEAD_SLOTS, previous["stop_slot"] - origin)):
        stop = min(next_origin + lead, origin + next_lead, previous["stop_slot"])
        for slot in range(max(origin + lead, summary["first_slot"]), stop):
            if slot % layout.SLOT_STRIDE == 0:
                yield lead, slot


def _read_superseded_forecasts(
    namespace: Namespace, table: CurveTable, previous: CurveSummary, summary: CurveSummary
) -> tuple[dict[TrackEntry, np.ndarray], dict[str, bytes]]:
    targets, area_count = (
        list(iter_superseded_slots(previous, summary)),
        previous["area_counts"][table.geography],
    )
    if not targets:
        return {}, {}
    names_json, forecasts = curves.read_area_names_json(namespace, table.geography), {}
    version = blake2b(names_json, digest_size=8).hexdigest()
    for lead, slot in targets:
        stored = curve_reader.read_curves(namespace, previous, table, [slot])
        columns, rows = curve_statistics.compute_columns(stored), np.empty(area_count, layout.FORECAST_FIELDS)
        for name in ("expected", "lower", "upper"):
            rows[name] = columns[name][0]
        rows["subscribers"] = np.minimum(stored.areas["subscribers"], curves.MAX_STORED_SUBSCRIBERS)
        forecasts[TrackEntry(lead, slot, previous["origin_slot"], version, area_count)] = rows
    return forecasts, {version: names_json}
