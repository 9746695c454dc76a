"""Logging of the long-running commands, to standard error."""

import logging
import sys
import time
from collections.abc import Iterator
from itertools import chain

from celltide.progress import count_progress

PROGRESS_INTERVAL_S = 2


class _StandardErrorHandler(logging.StreamHandler):
    """Looks up `sys.stderr` for each record, since a progress display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def configure_logging() -> None:
    """Log only Celltide's messages. The libraries log every retry, and raise their fatal errors."""
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        level=logging.CRITICAL,
        handlers=[_StandardErrorHandler()],
    )
    logging.getLogger("streams").setLevel(logging.INFO)


def log_progress(steps: Iterator[tuple[int, int]]) -> Iterator[None]:
    """Consume the `(done, total)` message counts of `steps`: as a bar on a terminal, and else in the log."""
    started_at = logged_at = time.monotonic()
    initial_count, total_count = first_step = next(steps, (0, 0))
    with count_progress("Reading", total_count, "messages") as set_done_count:
        for done_count, total_count in chain([first_step], steps):
            set_done_count(done_count)
            is_due = (now := time.monotonic()) > logged_at + PROGRESS_INTERVAL_S or done_count == total_count
            if is_due and done_count > initial_count and not sys.stderr.isatty():
                rate, logged_at = (done_count - initial_count) / (now - started_at), now
                rate_text = f"{rate:,.0f} a second, {(total_count - done_count) / rate:,.0f} s left"
                logging.getLogger(__name__).info(
                    f"{done_count:,} of {total_count:,} ({done_count / total_count:.0%}), {rate_text}"
                )
            yield
