"""The small-count rule across refreshes, which gives the aggregate scope's population tables.

As in `mobility_release`, a count keeps its released value until it has moved by over the threshold. Here the
release holds the counts before suppression, since one subscriber can decide whether a whole breakdown or
another area's flow is suppressed. A *location* is an area or a pair of areas. Its rows are revised together,
so that its breakdowns add up to its total.
"""

import polars as pl

from celltide.privacy.disclosure import SUPPRESSION_THRESHOLD, TOTAL_BREAKDOWN

LOCATION_KEY = ["table", "home", "work"]
ROW_KEY = [*LOCATION_KEY, "by", "group"]
COUNT_SCHEMA = pl.Schema(dict.fromkeys(ROW_KEY, pl.String()) | {"subscribers": pl.UInt32()})
# A smaller location is released as empty, so that the release keeps no erased subscriber's own flow.
MIN_RELEASED_TOTAL = 8


def revise_counts(released: pl.DataFrame, counts: pl.DataFrame, has_new_survey: bool) -> pl.DataFrame:
    """Return the release that follows `released`, for the current `counts`. Both have `COUNT_SCHEMA`.

    Further columns are estimates. They change only with their location, or with `has_new_survey`, when they
    are the current ones scaled to the released count.
    """
    counts = counts.filter(_select_location_total("subscribers") >= MIN_RELEASED_TOTAL)
    if released.is_empty():
        return counts
    if has_new_survey:
        estimates = pl.exclude(*COUNT_SCHEMA, "subscribers_right")
        released = (
            released.select(*COUNT_SCHEMA)
            .join(counts, ROW_KEY, "left")
            .with_columns((estimates * pl.col("subscribers") / pl.col("subscribers_right")).round(1))
            .drop("subscribers_right")
        )
    old, new = (
        frame.select(*ROW_KEY, pl.col("subscribers").cast(pl.Int64).alias(name))
        for name, frame in (("old", released), ("new", counts))
    )
    # A small location's breakdowns are not counted, so their absence is no change.
    has_breakdowns = pl.min_horizontal(map(_select_location_total, ("old", "new"))) > SUPPRESSION_THRESHOLD
    moved_locations = (
        old.join(new, ROW_KEY, "full", coalesce=True)
        .fill_null(0)
        .filter(
            (pl.col("new") - pl.col("old")).abs() > SUPPRESSION_THRESHOLD,
            has_breakdowns | (pl.col("by") == TOTAL_BREAKDOWN),
        )
    )
    return pl.concat(
        [
            released.join(moved_locations, LOCATION_KEY, "anti"),
            counts.join(moved_locations, LOCATION_KEY, "semi"),
        ]
    )


def _select_location_total(column: str) -> pl.Expr:
    """No class exceeds its location's total."""
    return pl.col(column).max().over(LOCATION_KEY)
