"""Dated mobility tables: the jobs that store them, and the queries and exports that serve them."""

from typing import get_args

from celltide.mobility import MobilityTable
from streams.jobs.feature import GRAPH_VIEW, Export, Feature, ShardJobSpec, ViewConsumer

REQUEST_OPTIONS = (
    "start",
    "end",
    "period",
    "hours",
    "diagonal",
    "home_rule",
    "home_days",
    "tie_break",
    "subset",
    "subset_days",
    "min_active_days",
    "threshold",
    "weighted",
    "metric",
    "statistic",
    "aggregate_scope",
)

FEATURE = Feature(
    shard_jobs={
        "mobility": ShardJobSpec("streams.jobs.mobility.job:ClosedDayJob", is_urgent=True),
        "mobility_revisions": ShardJobSpec("streams.jobs.mobility.job:RevisionJob", after=("population",)),
    },
    exports={
        table: Export(
            f"streams.jobs.mobility.exports:export_{table}",
            "mobility_revisions",
            ("geography", *REQUEST_OPTIONS),
        )
        for table in get_args(MobilityTable)
    },
    report_section=ViewConsumer("streams.jobs.mobility.report:build_section", GRAPH_VIEW),
)
