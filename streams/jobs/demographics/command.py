"""`celltide evaluate demographics`."""

import math
import sys
from typing import Annotated

import typer

from celltide.errors import NoDataYet
from celltide.progress import show_progress
from celltide.settings import Settings


def run_evaluate_demographics(
    settings: Settings,
    as_json: Annotated[bool, typer.Option("--json", help="Print the tables as JSON.")] = False,
) -> None:
    """Score each method for age and gender on 30% of your labels, beside the majority class."""
    import orjson

    from celltide.namespace import Namespace
    from streams.jobs.demographics.evaluation import MIN_LABELS, DemographicsDataset
    from streams.jobs.demographics.labels import LOAD_LABELS_COMMAND
    from streams.outputs.text_table import format_scores

    namespace = Namespace.open(settings)
    with show_progress("Evaluating age and gender"):
        dataset = DemographicsDataset(namespace)
        evaluations = {evaluation.attribute: evaluation for evaluation in dataset.evaluate_attributes()}
    counts = {name: (classes >= 0).sum() for name, classes in dataset.labels.classes.items()}
    insufficient_counts = " and ".join(
        f"{count} for {name}" for name, count in counts.items() if name not in evaluations
    )
    message = (
        f"Too few labels among the subscribers seen: {insufficient_counts}. "
        f"Scoring needs {MIN_LABELS}: {LOAD_LABELS_COMMAND}"
    )
    if not evaluations:
        raise NoDataYet(message)
    if insufficient_counts:
        print(message, file=sys.stderr)

    tables = {
        name: [
            evaluation.tabulate_by_method(),
            *evaluation.tabulate_breakdowns(),
            evaluation.tabulate_by_degree_and_distance(namespace.settings.demographics_method),
        ]
        for name, evaluation in evaluations.items()
    }
    if as_json:
        encoded = {name: [table.to_dict() for table in group] for name, group in tables.items()}
        print(orjson.dumps(encoded).decode())
        return
    for table in (table for group in tables.values() for table in group):
        rows = (
            [None if isinstance(cell, float) and math.isnan(cell) else cell for cell in row]
            for row in table.rows
        )
        body = format_scores([dict(zip(table.header, row, strict=True)) for row in rows])
        print(f"{table.title}\n\n{body}\n")
