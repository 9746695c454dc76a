"""`celltide query`: one answer, as tables or as JSON."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer

from celltide.client import Client
from celltide.errors import InvalidArgumentError, NoDataYet
from celltide.settings import Settings
from streams.cli import printing
from streams.cli.options import EndOption, GeographyOption, MetricOption, StartOption

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, as the HTTP API gives it.")]
AreaArgument = Annotated[str, typer.Argument(help="The name of a square, zone, cell, site or loaded area.")]
SubscriberArgument = Annotated[str, typer.Argument(metavar="ID", help="A number, or a pseudonym.")]


def run_query_forecast(
    settings: Settings,
    area: AreaArgument,
    start: StartOption = None,
    end: EndOption = None,
    geography: GeographyOption = None,
    metric: MetricOption = "activity",
    as_json: JsonOption = False,
) -> None:
    """An area's forecast for the next day, or for each slot of a range up to a week ahead."""
    client = Client(settings)
    answer = client.forecast(area, start=start, end=end, geography=geography, metric=metric, summarize=True)
    if not as_json and start is None and end is None:
        # Without curves that reach tomorrow, as in a store of 0.1.0, the stored horizons are all there is.
        with suppress(NoDataYet, InvalidArgumentError):
            answer |= client.forecast(area, start="now", end="+24h10m", geography=geography, metric=metric)
            _print_result(answer, printing.format_next_day, as_json)
            return
    _print_result(answer, printing.format_forecast, as_json)


def run_query_nowcast(
    settings: Settings,
    area: AreaArgument,
    geography: GeographyOption = None,
    metric: MetricOption = "activity",
    as_json: JsonOption = False,
) -> None:
    """An area's counts so far in the open slots, and their expected totals."""
    answer = Client(settings).nowcast(area, geography=geography, metric=metric)
    _print_result(answer, printing.format_nowcast, as_json)


def run_query_congestion(
    settings: Settings,
    start: StartOption = None,
    end: EndOption = None,
    metric: Annotated[
        str | None, typer.Option(help="activity or bytes. By default, that of the capacities.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="Cells in the table. JSON has them all.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """Cells ranked by the probability of exceeding their capacity in a range."""
    answer = Client(settings).congestion(start, end, metric=metric)
    _print_result(answer, lambda answer: printing.format_congestion(answer, top), as_json)


def run_query_track_record(
    settings: Settings,
    area: AreaArgument,
    geography: GeographyOption = None,
    metric: MetricOption = "activity",
    as_json: JsonOption = False,
) -> None:
    """How the forecasts that were published for an area's past week did."""
    answer = Client(settings).track_record(area, geography=geography, metric=metric)
    _print_result(answer, printing.format_track_record, as_json)


def run_query_subscriber(
    settings: Settings, identifier: SubscriberArgument, as_json: JsonOption = False
) -> None:
    """A subscriber's features, age, gender, home and work. The look-up is audited."""
    _print_result(Client(settings).subscriber(identifier), printing.format_subscriber, as_json)


def run_query_friends(
    settings: Settings,
    identifier: SubscriberArgument,
    reveal: Annotated[bool, typer.Option("--reveal", help="Show numbers, not pseudonyms.")] = False,
    on_net: Annotated[bool, typer.Option("--on-net", help="Only contacts who are clients.")] = False,
    as_json: JsonOption = False,
) -> None:
    """A subscriber's closest contacts. The look-up is audited."""
    _print_result(
        Client(settings).friends(identifier, reveal=reveal, on_net=on_net), printing.format_friends, as_json
    )


def run_query_zones(settings: Settings, as_json: JsonOption = False) -> None:
    """The activity and transit zones."""
    _print_result(Client(settings).zones(), printing.format_zones, as_json)


def run_query_alerts(settings: Settings, as_json: JsonOption = False) -> None:
    """The past day's surges and outages."""
    _print_result(Client(settings).alerts(), printing.format_alerts, as_json)


def _print_result(answer: Any, format_text: Callable[[Any], str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(answer, indent=2))
        return
    stale = f" Stale: {answer['stale_reason']}" if answer["stale"] else ""
    print(f"{format_text(answer)}\n\nStream time {answer['stream_time']}.{stale}")
