"""The thread that runs a worker's stream task, across rebalances and retriable errors."""

import logging
import threading
import time
from collections.abc import Callable

from celltide.errors import CelltideError
from streams.kafka.errors import RETRIABLE_ERRORS
from streams.runtime.allocator import trim_heap
from streams.runtime.stream_task import StreamTask
from streams.runtime.topic_binding import Assignment

# After a backlog this long, freed memory goes back to the system, since the models need it next.
MIN_TRIMMED_BACKLOG_S = 10.0
# Each step has a fixed cost, so a worker with no backlog lets records accumulate for this long.
STEP_INTERVAL_S = 0.2
RETRY_BACKOFF_S = 0.5

log = logging.getLogger(__name__)


class StreamThread(threading.Thread):
    """Steps `task`. It accepts an assignment only after `is_member()` confirms group membership."""

    def __init__(self, task: StreamTask, is_member: Callable[[], bool]) -> None:
        super().__init__(name="stream", daemon=True)
        self.task = task
        self.target_assignment: Assignment | None = None  # set by the group; None during a rebalance
        self.active_assignment: Assignment | None = None
        self.fatal_error: Exception | None = None
        self.status_message = "the group has assigned nothing"
        self.recovery_count = 0
        self.last_commit_at = time.monotonic()
        self._is_member = is_member
        self._caught_up_at = time.monotonic()
        self._stop_event = threading.Event()

    def run(self) -> None:
        try:
            while not self._stop_event.is_set() or self.active_assignment:
                try:
                    self._run_iteration()
                except RETRIABLE_ERRORS as error:
                    self._recover_from_error(error)
        except Exception as error:
            self.fatal_error, self.active_assignment = error, None

    def request_stop(self) -> None:
        """Make the thread commit and exit."""
        self.target_assignment = None
        self._stop_event.set()

    def _run_iteration(self) -> None:
        started_at, assignment, commit_count = (
            time.monotonic(),
            self.target_assignment,
            self.task.metrics.commit_count,
        )
        if self.active_assignment and self.active_assignment is not assignment:
            self.task.commit()
            self.active_assignment, self.status_message = None, "the group has assigned nothing"
        elif self.active_assignment:
            self.task.run_step()
            if not self.task.has_backlog:
                if started_at > self._caught_up_at + MIN_TRIMMED_BACKLOG_S:
                    trim_heap()
                self._caught_up_at = started_at
        # A worker that the group has evicted must not take its shards back from their new owners.
        elif assignment and self._is_member() and assignment is self.target_assignment:
            self.task.assign_partitions(assignment)
            self.active_assignment, self.status_message = assignment, "processing"
            log.info(
                "Serving partitions %s and shards %s.",
                ", ".join(str(list(indices)) for indices in assignment.partitions),
                list(assignment.shards),
            )
            return
        if self.task.metrics.commit_count > commit_count:
            self.last_commit_at = time.monotonic()
        if not (self.active_assignment and self.task.has_backlog):
            self._stop_event.wait(
                started_at + (STEP_INTERVAL_S if self.active_assignment else 0.02) - time.monotonic()
            )

    def _recover_from_error(self, error: CelltideError) -> None:
        if str(error) != self.status_message:
            log.warning("Going back to the last commit. %s", error)
        self.active_assignment, self.status_message = None, str(error)
        self.recovery_count += 1
        self._stop_event.wait(RETRY_BACKOFF_S)
