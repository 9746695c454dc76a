"""`celltide produce`."""

from pathlib import Path
from typing import Annotated

import typer

from celltide.progress import count_progress, show_progress
from celltide.settings import Settings

SpeedOption = Annotated[
    float | None,
    typer.Option(min=1e-3, help="Throttle to this multiple of event time. By default, full speed."),
]


def run_produce(
    settings: Settings,
    files: Annotated[list[Path], typer.Argument(help="Files, directories or globs; - is standard input.")],
    topic: Annotated[str, typer.Option(help="The topic, which is created if it is missing.")],
    speed: SpeedOption = None,
    partitions: Annotated[int, typer.Option(min=1, help="Partitions of a new topic.")] = 4,
) -> None:
    """Send files of records to a Kafka topic, as JSON messages."""
    from streams.admin import produce
    from streams.runtime import log_setup

    log_setup.configure_logging()
    sent_count = 0
    with show_progress(f"Sending to {topic}"), count_progress("Sent", None, "messages") as set_sent_count:
        for batch_count in produce.produce_files(settings, files, topic, partitions, speed):
            set_sent_count(sent_count := sent_count + batch_count)
    print(f"Sent {sent_count:,} messages to {topic}.")
