"""`celltide evaluate forecast`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from celltide.progress import show_progress
from celltide.records import SLOTS_PER_DAY
from celltide.settings import Settings

_COLUMN_TITLES = {
    "horizon_minutes": "Minutes",
    "model": "Model",
    "success": "Success",
    "brier": "Brier",
    "success_changing": "Success, changing",
    "brier_changing": "Brier, changing",
    "coverage_80": "80% interval",
}


def run_evaluate_forecast(
    settings: Settings,
    start: Annotated[
        str | None,
        typer.Option("--from", help="The first origin, a local date or time. By default, two thirds in."),
    ] = None,
    stop: Annotated[str | None, typer.Option("--to", help="Origins end before this date or time.")] = None,
    predictions: Annotated[
        Path | None, typer.Option(help="Also write every prediction, as CSV or Parquet.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Backtest the forecasts beside the paper's chain, persistence and last week."""
    import orjson

    from celltide.layout.activity import format_slot_time
    from celltide.namespace import Namespace
    from streams.jobs.activity.evaluation import ForecastBacktest, select_origins
    from streams.jobs.activity.series import ActivitySeries, load_area_map
    from streams.views.activity import ActivityView

    namespace = Namespace.open(settings)
    with show_progress("Loading the activity"):
        series = ActivitySeries(namespace, ActivityView(namespace), load_area_map(namespace))
        backtest = ForecastBacktest(series, select_origins(series, start, stop))
    if (
        namespace.settings.levels in ("auto", "per-area")
        and backtest.origins.start - series.slots.start < SLOTS_PER_DAY
    ):
        print(
            "The thresholds rest on less than a day before --from. Start later, or give a pair.",
            file=sys.stderr,
        )
    with show_progress("Backtesting the forecasts"):
        if predictions:
            backtest.write_predictions(predictions)
        else:
            for _ in backtest.iter_predictions():
                pass
    result = {
        "from": format_slot_time(namespace, backtest.origins.start),
        "to": format_slot_time(namespace, backtest.origins.stop),
        "areas": len(series.area_names),
        "levels": namespace.settings.levels,
        "area_slots": backtest.scores.area_slot_count,
        "alerts": backtest.scores.alert_count,
        "scores": backtest.build_score_rows(),
    }
    if as_json:
        print(orjson.dumps(result).decode())
    else:
        _print_scores(result)


def _print_scores(result: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [
        Column(title, justify="left" if name == "model" else "right")
        for name, title in _COLUMN_TITLES.items()
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in result["scores"]:
        cells = (row[name] for name in _COLUMN_TITLES)
        table.add_row(
            *(
                "" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell)
                for cell in cells
            ),
            end_section=row["model"] == "last_week",
        )
    Console(width=110, markup=False, highlight=False).print(
        "Origins from {from} until {to}, in {areas:,} areas, with levels {levels}.".format(**result),
        table,
        '"Changing" counts only the forecasts whose level turned out to differ from the origin\'s.',
        "Alerts were raised in {alerts:,} of {area_slots:,} area-slots.".format(**result),
        sep="\n",
    )
