"""The cells' capacities for each metric, from the columns that name a unit and from the one that does not."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from celltide.records import SLOT_S

BYTES_PER_SLOT_PER_MBPS = 1e6 / 8 * SLOT_S
# A capacity is rarely far below the load, so the boundary between the units is at least this share of it.
MIN_BOUNDARY_LOAD_SHARE = 0.01
# If at least this share of the bare numbers is on each side of the boundary, either metric may be requested.
MIN_AMBIGUOUS_SHARE = 0.1
UNIT_NAMES = {"activity": "events", "bytes": "bytes"}


class Capacities(NamedTuple):
    """`by_metric` has arrays of shape (cells,), NaN where unknown, and the default metric is its first key.

    `note` says how the column `capacity` was read, if it has a value.
    """

    by_metric: dict[str, np.ndarray]
    note: str | None


def assign_capacities(cells: pl.DataFrame, peak_loads: Mapping[str, float]) -> Capacities:
    """Return the capacities in the rows `cells` of the cells table, for each metric that has any.

    `peak_loads` has an average cell's load in its busiest slot, for each metric that is forecast. It decides
    the unit of the column `capacity`, since a cell's bytes exceed its events by orders of magnitude.
    """
    columns = {
        "activity": pl.col("capacity_events"),
        "bytes": pl.coalesce("capacity_bytes", pl.col("capacity_mbps") * BYTES_PER_SLOT_PER_MBPS),
    }
    bare_metrics, note = _infer_metrics(cells["capacity"].drop_nulls().to_numpy(), peak_loads)
    for metric in bare_metrics:
        columns[metric] = columns[metric].fill_null(pl.col("capacity"))
    table = cells.select(**columns).cast(pl.Float32)
    metrics = sorted(
        (metric for metric in dict.fromkeys([*bare_metrics, "bytes", "activity"]) if table[metric].count()),
        key=lambda metric: (metric not in peak_loads, -table[metric].count()),
    )
    return Capacities({metric: table[metric].to_numpy() for metric in metrics}, note)


def _infer_metrics(values: np.ndarray, peak_loads: Mapping[str, float]) -> tuple[list[str], str | None]:
    """Return the metrics that the bare numbers `values` may limit, likeliest first, and the reason."""
    if not len(values):
        return [], None
    event_load, byte_load = peak_loads["activity"], peak_loads.get("bytes", 0)
    if byte_load > event_load:
        boundary = max((event_load * byte_load) ** 0.5, MIN_BOUNDARY_LOAD_SHARE * byte_load)
        byte_count = int((values > boundary).sum())
        counts = {"bytes": byte_count, "activity": len(values) - byte_count}
        metrics = sorted(
            (metric for metric, count in counts.items() if count >= MIN_AMBIGUOUS_SHARE * len(values)),
            key=lambda metric: -counts[metric],
        )
        reason = (
            f"{counts[metrics[0]]:,} of its {len(values):,} values are nearer to an average cell's peak of"
            f" {peak_loads[metrics[0]]:.3g} {UNIT_NAMES[metrics[0]]}"
        )
    else:
        metrics, reason = ["activity"], "no data volume is forecast"
    alternative = f", unless the metric {metrics[1]} is requested" if metrics[1:] else ""
    return metrics, (
        f"The column `capacity` has no unit, and is read as {UNIT_NAMES[metrics[0]]} a slot{alternative}:"
        f" {reason}. To state the unit, name it `capacity_events`, `capacity_bytes` or `capacity_mbps`."
    )
