"""`celltide evaluate friends`."""

import json
from typing import Annotated

import typer

from celltide.namespace import Namespace
from celltide.progress import show_progress
from celltide.settings import Settings


def run_evaluate_friends(
    settings: Settings,
    later: Annotated[
        bool, typer.Option("--later", help="Evaluate on later contact, even with ratings.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Score closeness beside call count and talk time: on your ratings, or else on later contact."""
    from streams.jobs.closeness.evaluation import evaluate_later_contact, evaluate_ratings
    from streams.outputs.text_table import format_scores
    from streams.views.edge_details import EdgeDetailView
    from streams.views.graph import GraphView

    namespace = Namespace.open(settings)
    with show_progress("Evaluating closeness"):
        graph_view = GraphView(namespace, EdgeDetailView)
        result = None if later else evaluate_ratings(namespace, graph_view)
        result = result or evaluate_later_contact(namespace, graph_view)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        print(result.method)
        print(f"{result.subscriber_count:,} subscribers, {result.pair_count:,} pairs of contacts.\n")
        print(format_scores(result.model_scores))
