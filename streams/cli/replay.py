"""`celltide replay`."""

from typing import Annotated

import typer

from celltide.progress import show_progress
from celltide.settings import Settings
from streams.admin.model_settings import persist_settings_on_success
from streams.cli.ingest import ConfirmJumpOption
from streams.cli.produce import SpeedOption
from streams.cli.refresh import refresh_and_print_summary
from streams.cli.status import describe_records
from streams.cli.worker import TOPIC_HELP
from streams.runtime.allocator import configure_allocators
from streams.runtime.input_topics import parse_topic_options

BOUND_HELP = "an ISO 8601 time, one offset for all partitions, or PARTITION:OFFSET,..."


def run_replay(
    settings: Settings,
    topic: Annotated[list[str], typer.Option(help=TOPIC_HELP)],
    start: Annotated[str | None, typer.Option("--from", help=f"Inclusive start: {BOUND_HELP}")] = None,
    stop: Annotated[str | None, typer.Option("--to", help=f"Exclusive end: {BOUND_HELP}")] = None,
    record_time: Annotated[
        bool, typer.Option("--record-time", help="Match times with the records' own, not Kafka's timestamps.")
    ] = False,
    speed: SpeedOption = None,
    models: Annotated[bool, typer.Option(help="Refresh the models.")] = True,
    confirm_jump: ConfirmJumpOption = False,
) -> None:
    """Replay a range of each topic into a namespace, then exit. Run it again to resume."""
    configure_allocators()
    from celltide.namespace import Namespace
    from celltide.status import read_status
    from streams.kafka.security import build_client_options
    from streams.runtime import log_setup, replay
    from streams.runtime.history_maintenance import run_history_maintenance
    from streams.runtime.ingest.pipeline import apply_held_records
    from streams.runtime.scheduler.process import ModelProcess

    build_client_options(settings)
    log_setup.configure_logging()
    namespace = Namespace.open(settings, create=True)
    service, request = (
        ModelProcess(namespace.settings),
        replay.ReplayRequest(parse_topic_options(topic, settings.format), start, stop, speed, record_time),
    )
    with persist_settings_on_success(namespace):
        try:
            with show_progress("Replaying"):
                for _ in log_setup.log_progress(replay.replay_topic(namespace, request)):
                    if models and speed:
                        service.ensure_running()
        finally:
            service.stop()
        if confirm_jump:
            apply_held_records(namespace)
        run_history_maintenance(namespace)
        if models:
            refresh_and_print_summary(namespace, cold=False)
    print(describe_records(read_status(namespace)))
