"""`celltide evaluate routines`."""

import json
from typing import Annotated

import typer

from celltide.layout import routines
from celltide.namespace import Namespace
from celltide.progress import show_progress
from celltide.settings import Settings


def run_evaluate_routines(
    settings: Settings,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Score routines against the most visited cell, and homes and workplaces against the usual hour rules."""
    from streams.jobs.routines.evaluation import evaluate_routines
    from streams.outputs.text_table import format_scores
    from streams.views.graph import GraphView

    namespace = Namespace.open(settings)
    with show_progress("Evaluating routines"):
        result = evaluate_routines(namespace, GraphView(namespace))
    bias = routines.read_population_table(namespace, "bias")
    if as_json:
        print(json.dumps(result.to_dict() | {"bias": bias}))
        return
    tables = {
        f"The cells of {result.subscriber_count:,} subscribers' records from {result.held_out_from} on,"
        " predicted from the days before": result.location_scores,
        f"Homes and workplaces, against {result.ground_truth}": result.home_work_scores,
        "Subscribers beside the survey": bias,
    }
    print("\n\n".join(f"{title}\n\n{format_scores(rows)}" for title, rows in tables.items() if rows))
