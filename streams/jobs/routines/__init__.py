"""Routines, homes and population tables: the jobs, exports, evaluation and report section."""

from streams.jobs.feature import GRAPH_VIEW, Export, Feature, ShardJobSpec, ViewConsumer

FEATURE = Feature(
    shard_jobs={
        "routines": ShardJobSpec("streams.jobs.routines.job:RoutinesJob", scans_history=True),
        "population": ShardJobSpec(
            "streams.jobs.routines.population:PopulationJob", after=("routines", "demographics")
        ),
    },
    exports={
        "places": Export("streams.jobs.routines.exports:export_places", "routines"),
        "routines": Export("streams.jobs.routines.exports:export_routines", "routines"),
        "residents": Export("streams.jobs.routines.exports:export_residents", "population"),
        "workers": Export("streams.jobs.routines.exports:export_workers", "population"),
        "commutes": Export("streams.jobs.routines.exports:export_commutes", "population"),
        "bias": Export("streams.jobs.routines.exports:export_bias", "population"),
    },
    report_section=ViewConsumer("streams.jobs.routines.report:build_section", GRAPH_VIEW),
    evaluations={"routines": "streams.jobs.routines.command:run_evaluate_routines"},
)
