"""The small-count rule across revisions and periods, which gives the aggregate scope's mobility tables.

A table's *release* is what the aggregate scope sees of it. It begins as the stored table. Late records, an
erasure or an opt-out then change rows by a few subscribers. Showing those rows, or withholding them, would
list the areas that those subscribers visited, so they keep their released counts. A count that is added
later, by a revision or a new geography, is judged against those.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from celltide.privacy.disclosure import SUPPRESSION_THRESHOLD
from celltide.privacy.mobility_nesting import iter_nested_rows
from celltide.privacy.mobility_tables import CountTable, TableId, TablesByGeography, decode_rows, is_small

MIN_RELATIVE_MEAN_CHANGE = 0.1


class PublishedTable(NamedTuple):
    """One period's disclosed `rows`, and its `total` of distinct subscribers unless that is withheld."""

    rows: pl.DataFrame
    total: int | None


def revise_release(
    release: PublishedTable, keys: np.ndarray, table: PublishedTable, counted: CountTable
) -> PublishedTable:
    """Return the release that follows `release`, which is itself if nothing has moved enough.

    `keys` (rows,) encodes the areas of `release`. The revised `table` has the rows that `counted` discloses.
    A count keeps its released value until it has moved by over the threshold, and a mean by over a tenth.
    """
    rows, table_keys = release.rows, counted.keys[counted.is_disclosed]
    is_retained = np.abs(counted.get_counts(keys) - rows["subscribers"].to_numpy()) <= SUPPRESSION_THRESHOLD
    is_added = ~np.isin(table_keys, keys[is_retained], assume_unique=True)
    for name in [column.name for column in rows if column.dtype.is_float()]:
        old_means, new_means = rows[name].to_numpy(), np.full(len(counted.keys) + 1, np.nan)
        new_means[:-1][counted.is_disclosed] = table.rows[name].to_numpy()
        new_means = new_means[counted.find_rows(keys)]
        if (has_moved := np.abs(new_means - old_means) > MIN_RELATIVE_MEAN_CHANGE * old_means).any():
            rows = rows.with_columns(pl.Series(name, np.where(has_moved, new_means, old_means)))
    if is_added.any() or not is_retained.all():
        rows = pl.concat([rows.filter(is_retained), table.rows[rows.columns].filter(is_added)])
        rows = rows[np.argsort(np.append(keys[is_retained], table_keys[is_added]))]
    is_total_retained = release.total and abs(counted.total - release.total) <= SUPPRESSION_THRESHOLD
    total = release.total if is_total_retained else table.total
    return release if rows is release.rows and total == release.total else PublishedTable(rows, total)


def find_revealing_additions(
    releases: Mapping[TableId, CountTable],
    previous: Mapping[TableId, CountTable],
    counted: TablesByGeography,
    cell_areas: Mapping[str, np.ndarray],
) -> dict[TableId, np.ndarray]:
    """Return which counts that one period's `releases` add would be revealing beside those that they retain.

    `previous` holds the releases before them. In both, a withheld total is 0. `counted` has the suppressed
    tables that were revised, and `cell_areas` is as for `suppress_tables`. Each mask has shape (rows + 1,),
    and ends with the total. A retained count can be out of date, so differences of either sign matter.
    """
    old_counts = {
        table_id: _get_previous_counts(table, previous.get(table_id)) for table_id, table in releases.items()
    }
    is_added = {
        table_id: np.append(table.counts, table.total) != old_counts[table_id]
        for table_id, table in releases.items()
    }
    is_revealing = {table_id: np.zeros_like(mask) for table_id, mask in is_added.items()}
    if not any(mask.any() for mask in is_added.values()):
        return is_revealing
    tables: dict[str, dict[str, CountTable]] = {geography: {} for geography in cell_areas}
    for (name, geography), table in releases.items():
        tables[geography][name] = table
    for nesting in iter_nested_rows(tables, cell_areas, SUPPRESSION_THRESHOLD):
        part, whole = nesting
        is_part_added, is_whole_added = (
            is_added[rows.name, rows.geography][rows.indices] for rows in nesting
        )
        is_close = is_small(np.abs(whole.counts - part.counts), SUPPRESSION_THRESHOLD)
        is_part_revealing = is_close & is_part_added & ~is_whole_added
        is_whole_revealing = is_close & is_whole_added & ~is_part_added
        if part.name in (whole.name, "relocations"):  # whose rows add up towards the whole
            is_close = is_small(np.abs(nesting.compute_remainders()), SUPPRESSION_THRESHOLD)
            is_whole_revealing |= is_close & is_whole_added & (nesting.sum_parts(~is_part_added) > 0)
            is_part_revealing[nesting.find_smallest_parts(is_close & is_part_added & ~is_whole_added)] = True
        for rows, mask in zip(nesting, (is_part_revealing, is_whole_revealing), strict=True):
            is_revealing[rows.name, rows.geography][rows.indices[mask]] = True
    # A retained row that its table now withholds may complete a longer sum with a new row that it overlaps.
    for (name, geography), release in releases.items():
        if not (revised := counted[geography].get(name)):
            continue
        is_withheld = ~np.append(revised.is_disclosed, False)[revised.find_rows(release.keys)]
        if len(keys := release.keys[is_withheld & (release.keys >= 0)]):
            cell_masks = [np.isin(cell_areas[geography], areas) for areas in decode_rows(keys)]
            for other in cell_areas.keys() - {geography}:
                origin, destination = (
                    np.isin(areas, cell_areas[other][mask])
                    for areas, mask in zip(decode_rows(releases[name, other].keys), cell_masks, strict=True)
                )
                is_revealing[name, other][:-1] |= origin & destination & (old_counts[name, other][:-1] == 0)
    return is_revealing


def _get_previous_counts(table: CountTable, previous: CountTable | None) -> np.ndarray:
    """Return the count in `previous`, or 0, of each row of `table` and then of its total."""
    if not previous:
        return np.zeros(len(table.keys) + 1, np.int64)
    order = np.argsort(previous.keys)  # a geography that is loaded again can number its areas anew
    counts = CountTable(previous.keys[order], previous.counts[order], previous.total).get_counts(table.keys)
    return np.append(np.where(table.keys < 0, table.counts, counts), previous.total)


def suppress_nested_periods(
    table: PublishedTable, presence: PublishedTable, parts: Sequence[PublishedTable]
) -> PublishedTable:
    """Return a week's or a month's `table` by area, without the areas that a shorter period would expose.

    `presence` is that of the same period, and `parts` has that of each day and week within it. The difference
    between the two is exactly the subscribers who were in the area, but not during the shorter period.
    """
    if not parts:
        return table
    differences = (
        pl.concat(part.rows.lazy() for part in parts)
        .join(presence.rows.lazy(), "area", suffix="_whole")
        .select("area", difference=pl.col("subscribers_whole") - pl.col("subscribers"))
        .filter(pl.col("difference").is_between(1, SUPPRESSION_THRESHOLD))
        .group_by("area")
        .min()
        .collect()
    )
    total = presence.total or 0
    # The total less the other rows would give the withheld rows, and so the sum of their differences.
    remainders = [total - int(presence.rows["subscribers"].sum()) + int(differences["difference"].sum())]
    remainders += [total - part.total for part in parts if part.total]
    return PublishedTable(
        table.rows.join(differences, "area", "anti", maintain_order="left"),
        None if any(0 < remainder <= SUPPRESSION_THRESHOLD for remainder in remainders) else table.total,
    )
