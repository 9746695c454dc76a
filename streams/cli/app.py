"""The CLI entry point: resolves a command lazily, adds the settings' flags, and reports errors."""

import atexit
import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any

import typer

from celltide.errors import CelltideError
from celltide.settings import Settings, load_settings
from streams.jobs.registry import EVALUATIONS

COMMANDS = {
    "demo": "streams.cli.demo:run_demo",
    "simulate": "streams.cli.simulate:run_simulate",
    "inspect": "streams.cli.inspect:run_inspect",
    "load": "streams.cli.load:run_load",
    "ingest": "streams.cli.ingest:run_ingest",
    "refresh": "streams.cli.refresh:run_refresh",
    "produce": "streams.cli.produce:run_produce",
    "worker": "streams.cli.worker:run_worker",
    "replay": "streams.cli.replay:run_replay",
    "topics list": "streams.cli.topics:run_topics_list",
    "topics retire": "streams.cli.topics:run_topics_retire",
    "topics resume": "streams.cli.topics:run_topics_resume",
    "confirm-jump": "streams.cli.confirm_jump:run_confirm_jump",
    "discard-held": "streams.cli.discard_held:run_discard_held",
    "promote": "streams.cli.promote:run_promote",
    "namespaces list": "streams.cli.namespaces:run_namespaces_list",
    "namespaces drop": "streams.cli.namespaces:run_namespaces_drop",
    "namespaces copy": "streams.cli.namespaces:run_namespaces_copy",
    "backup": "streams.cli.namespaces:run_backup",
    "restore": "streams.cli.namespaces:run_restore",
    "forget": "streams.cli.forget:run_forget",
    "deadletters list": "streams.cli.deadletters:run_deadletters_list",
    "deadletters resend": "streams.cli.deadletters:run_deadletters_resend",
    "serve": "streams.cli.serve:run_serve",
    "query forecast": "streams.cli.query:run_query_forecast",
    "query congestion": "streams.cli.query:run_query_congestion",
    "query track-record": "streams.cli.query:run_query_track_record",
    "query subscriber": "streams.cli.query:run_query_subscriber",
    "query friends": "streams.cli.query:run_query_friends",
    "query segment": "streams.cli.segment:run_query_segment",
    "query zones": "streams.cli.query:run_query_zones",
    "query nowcast": "streams.cli.query:run_query_nowcast",
    "query alerts": "streams.cli.query:run_query_alerts",
    "report": "streams.cli.report:run_report",
    "status": "streams.cli.status:run_status",
    "export": "streams.cli.export:run_export",
    **{f"evaluate {name}": path for name, path in EVALUATIONS.items()},
}
GROUP_HELP = {
    "topics": "List, retire or resume the input topics.",
    "namespaces": "List, drop or copy the store's namespaces.",
    "deadletters": "List or resend the rejected records.",
    "query": "Query a forecast, congestion, a subscriber, their friends, the zones or the alerts.",
    "evaluate": "Score a model beside its baselines, on your own data.",
}
APP_HELP = "Live features, social graph, activity forecasts and subscriber models from call detail records."


def _build_setting_parameters(hidden: bool = False) -> dict[str, inspect.Parameter]:
    help_texts = {"config": "A TOML file of settings. By default, celltide.toml."}
    help_texts |= {name: field.description or "" for name, field in Settings.model_fields.items()}
    flags = {}
    for name, text in help_texts.items():
        field = Settings.model_fields.get(name)
        value_type = Path if field is None else bool if field.annotation is bool else str
        default_text = field is not None and isinstance(field.default, str | int) and str(field.default)
        option = typer.Option(help=text, show_default=default_text, hidden=hidden, rich_help_panel="Settings")
        flags[name] = inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[value_type | None, option],
        )
    return flags


def _add_setting_options(
    command: Callable[..., None], global_settings: dict[str, Any]
) -> Callable[..., None]:
    """Replace a command's ``settings`` parameter with a flag for each setting."""
    command_parameters = dict(inspect.signature(command, eval_str=True).parameters)
    if command_parameters.pop("settings", None) is None:
        return command
    flags = {
        name: flag for name, flag in _build_setting_parameters().items() if name not in command_parameters
    }

    def run_with_settings(**arguments: Any) -> None:
        explicit_settings = {name: value for name in flags if (value := arguments.pop(name)) is not None}
        command(load_settings(**global_settings | explicit_settings), **arguments)

    return _set_signature(
        functools.wraps(command)(run_with_settings), [*command_parameters.values(), *flags.values()]
    )


def _set_signature(function: Any, parameters: list[inspect.Parameter]) -> Callable[..., None]:
    function.__signature__ = inspect.Signature(parameters)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        from celltide.layout.migration import STORE_FORMAT

        print(f"celltide {version('celltide')} (store format {STORE_FORMAT})")
        raise typer.Exit


def build_app(arguments: list[str]) -> typer.Typer:
    """Build the application with only the command that `arguments` name, or all if they name none."""
    app = typer.Typer(
        help=APP_HELP, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    global_settings: dict[str, Any] = {}  # settings given before the command's name

    def store_global_settings(version: bool, **flags: Any) -> None:
        global_settings.update(flags)

    option = typer.Option(
        "--version", help="Print the version and the store format.", callback=_print_version, is_eager=True
    )
    version = inspect.Parameter(
        "version", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, option]
    )
    app.callback()(
        _set_signature(store_global_settings, [version, *_build_setting_parameters(hidden=True).values()])
    )
    exact_matches = [name for name in COMMANDS if name.split() == arguments[: len(name.split())]]
    group_matches = [name for name in COMMANDS if name.split()[:1] == arguments[:1]]
    groups: dict[str, typer.Typer] = {}
    for name in exact_matches or group_matches or COMMANDS:
        group, _, leaf = name.rpartition(" ")
        if group and group not in groups:
            groups[group] = typer.Typer(help=GROUP_HELP[group], no_args_is_help=True)
            app.add_typer(groups[group], name=group)
        groups.get(group, app).command(leaf)(
            _add_setting_options(resolve_name(COMMANDS[name]), global_settings)
        )
    return app


def main() -> None:
    """Run the command in `sys.argv`, and print user errors without a traceback."""
    # OpenBLAS reads this when NumPy is imported, also in a child process. Its idle threads would spin between
    # the models' many small calls.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    atexit.register(gc.freeze)  # or the exit would scan every object that Numba and Polars import
    try:
        build_app(sys.argv[1:])(prog_name="celltide")
    except CelltideError as error:
        sys.exit(f"Error: {error}")
    except BrokenPipeError:  # as in `celltide export features | head`
        os._exit(0)
    except OSError as error:
        if error.filename is None:
            raise
        sys.exit(f"Error: {error.filename}: {error.strerror}.")
