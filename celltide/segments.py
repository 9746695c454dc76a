"""Segments: the clients whose published age, gender, routine, home and work meet a query."""

from typing import Any

import numpy as np
import polars as pl

from celltide import answers
from celltide.errors import InvalidArgumentError, NoDataYet, UnknownArea
from celltide.layout import demographics, opt_outs, routines
from celltide.layout.erasure import read_erased_pseudonyms
from celltide.layout.geographies import DEFAULT_GEOGRAPHY, list_geography_names
from celltide.namespace import Namespace
from celltide.privacy.audit import reveal_numbers, write_audit_entry
from celltide.privacy.disclosure import (
    SUPPRESSION_THRESHOLD,
    TOTAL_BREAKDOWN,
    SuppressedError,
    is_disclosable,
)
from celltide.privacy.pseudonyms import format_pseudonym
from celltide.reader import ReadSnapshot, SnapshotReader
from celltide.segment_query import SegmentQuery
from celltide.subscriber_lookup import build_attribute_frame, gather_names

COLUMN_BY_CRITERION = {
    "age": "age_group",
    "gender": "gender",
    "routine": "routine",
    "home": "home_area",
    "work": "work_area",
}
BLOCK_SUBSCRIBERS = 100_000


def count_segment(reader: SnapshotReader, query: SegmentQuery) -> answers.SegmentCount:
    """Return the number of clients in the store of `reader` who meet `query`, or None if it is small."""
    freshness, members = reader.read_consistently(lambda snapshot: _select_members(snapshot, query))
    count = len(members) if is_disclosable(len(members)) else None
    return {**freshness, "subscribers": count, "exact": count is not None}


def list_segment(
    reader: SnapshotReader, query: SegmentQuery, reveal: bool, who: str | None
) -> tuple[answers.Stamp, pl.DataFrame]:
    """Return the freshness and the members of `query` from `reader`, and audit that under `who`.

    Members are pseudonyms or, with `reveal`, phone numbers.
    """
    freshness, members = reader.read_consistently(lambda snapshot: _select_members(snapshot, query))
    namespace, pseudonyms = reader.get_cached_snapshot().namespace, members["subscriber"].to_list()
    criteria = query.model_dump_json(exclude_defaults=True)
    write_audit_entry(namespace, "segment", f"{criteria}: {len(members)} subscribers", who)
    names = (
        reveal_numbers(namespace, pseudonyms, f"segment {criteria}", who)
        if reveal
        else map(format_pseudonym, pseudonyms)
    )
    return freshness, members.with_columns(pl.Series("subscriber", list(names), pl.String))


def count_published_segment(snapshot: ReadSnapshot, query: SegmentQuery) -> answers.SegmentCount:
    """Return a lower bound on the size of `query` in `snapshot`, for an aggregate token.

    It sums rows of the population tables and reads nothing else, so no difference between such counts
    discloses more than those tables do. A query that they cannot answer raises `SuppressedError`.
    An unknown area has no row, like a withheld one.
    """
    breakdowns = [name for name in ("age", "gender", "routine") if getattr(query, name) is not None]
    if len(breakdowns) > 1 or query.min_confidence or query.geography != DEFAULT_GEOGRAPHY:
        raise SuppressedError(
            "An aggregate token may select by home and work areas of the grid, and by one of age, gender and"
            " routine. Differences between finer counts could isolate a person, so they need a"
            " subscriber token."
        )
    _require_results(snapshot, "population")
    if query.work is None:
        table, selection = "residents", {"area": query.home}
    elif query.home is None:
        table, selection = "workers", {"area": query.work}
    else:
        table, selection = "flows", {"home": query.home, "work": query.work}
    selection["by"] = breakdowns or [TOTAL_BREAKDOWN]
    selection["group"] = getattr(query, breakdowns[0]) if breakdowns else None
    allowed_values = {column: set(values) for column, values in selection.items() if values is not None}
    count = sum(
        row["subscribers"]
        for row in routines.read_population_table(snapshot.namespace, table, is_released=True)
        if all(row[column] in values for column, values in allowed_values.items())
    )
    return {**snapshot.get_model_freshness("population"), "subscribers": count or None, "exact": False}


def describe_count(answer: answers.SegmentCount) -> str:
    """Return the count in `answer` as a sentence."""
    count = answer["subscribers"]
    return f"{count:,} clients." if count else f"Withheld: {SUPPRESSION_THRESHOLD} clients or fewer."


def _select_members(snapshot: ReadSnapshot, query: SegmentQuery) -> tuple[answers.Stamp, pl.DataFrame]:
    namespace = snapshot.namespace
    _require_results(snapshot, "routines")
    mapping = _read_cell_areas(namespace, query)
    # The routines job publishes a row for every client. Opt-outs and erasures apply before its next run.
    pseudonyms, rows, cell_names = routines.read_all_routines(namespace)
    erased = np.array(read_erased_pseudonyms(namespace), np.uint64)
    indices = np.flatnonzero(~np.isin(pseudonyms, np.union1d(opt_outs.read_opt_outs(namespace), erased)))
    area_by_cell = gather_names(mapping["areas"], np.array(mapping["cell_areas"], np.int64)).to_list()
    conditions, frames, missing_labels = (
        [pl.lit(True)],
        [],
        {name for name in demographics.CLASSES if getattr(query, name)},
    )
    for name, column in COLUMN_BY_CRITERION.items():
        if (values := getattr(query, name)) is not None:
            conditions.append(pl.col(column).is_in(pl.Series(values, dtype=pl.String).implode()))
            if query.min_confidence and name != "routine":
                conditions.append(pl.col(f"{name}_confidence") >= query.min_confidence)
    if query.min_confidence and all(
        getattr(query, name) is None for name in ("age", "gender", "home", "work")
    ):
        raise InvalidArgumentError(
            "min_confidence applies to age, gender, home and work. Select by one of them."
        )
    for block in np.array_split(indices, len(indices) // BLOCK_SUBSCRIBERS + 1):
        frame = build_attribute_frame(
            demographics.read_rows(namespace, pseudonyms[block]), rows[block], cell_names
        )
        frame = frame.insert_column(0, pl.Series("subscriber", pseudonyms[block])).with_columns(
            gather_names(area_by_cell, rows[role][block]).alias(f"{role}_area") for role in ("home", "work")
        )
        missing_labels = {name for name in missing_labels if frame[COLUMN_BY_CRITERION[name]].is_null().all()}
        frames.append(frame.filter(conditions))
    if missing_labels:
        raise NoDataYet(
            f"No client has a predicted {' or '.join(sorted(missing_labels))}. Run "
            "`celltide load labels FILE`, then `celltide refresh`."
        )
    return snapshot.get_model_freshness("demographics", "routines"), pl.concat(frames)


def _read_cell_areas(namespace: Namespace, query: SegmentQuery) -> dict[str, Any]:
    """Return the stored mapping of `query.geography`, after checking that it has the query's areas."""
    if query.geography not in (names := list_geography_names(namespace)):
        raise InvalidArgumentError(
            f"There is no geography {query.geography!r}. Choose from {', '.join(names)}."
        )
    mapping, areas = (
        routines.read_cell_areas(namespace, query.geography),
        {*(query.home or ()), *(query.work or ())},
    )
    if mapping is None and areas:
        raise NoDataYet(
            f"Homes are not yet mapped to the geography {query.geography!r}. Run `celltide refresh`."
        )
    mapping = mapping or {"areas": [], "cell_areas": []}
    if unknown_areas := areas.difference(mapping["areas"]):
        raise UnknownArea(f"The geography {query.geography!r} has no area {min(unknown_areas)!r}.")
    return mapping


def _require_results(snapshot: ReadSnapshot, job_name: str) -> None:
    if job_name.encode() not in snapshot.models:
        cause = snapshot.describe_errors(job_name) or "Ingest call records, or run `celltide refresh`."
        raise NoDataYet(f"There are no segments yet. {cause}")
