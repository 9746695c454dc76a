"""Age and gender in the running system: the job, the export, the evaluation and the report."""

from streams.jobs.feature import GRAPH_VIEW, WINDOW_VIEW, Export, Feature, ViewConsumer

FEATURE = Feature(
    jobs={"demographics": ViewConsumer("streams.jobs.demographics.job:DemographicsJob", WINDOW_VIEW)},
    exports={
        "demographics": Export(
            "streams.jobs.demographics.exports:export_demographics", "demographics", ("q",)
        ),
    },
    report_section=ViewConsumer("streams.jobs.demographics.report:build_section", GRAPH_VIEW),
    evaluations={"demographics": "streams.jobs.demographics.command:run_evaluate_demographics"},
)
