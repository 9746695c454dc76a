"""Scheduling the jobs of one root view. A job's failure stops no other job."""

import logging
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

from celltide.errors import CelltideError, FencedError, StoreUnreachable
from celltide.layout import job_errors, model_summaries, shards
from celltide.local_calendar import LocalCalendar
from celltide.namespace import Namespace
from celltide.store import Transaction
from celltide.store.chunking import commit_in_chunks
from celltide.store.lease import Lease
from streams.engine.window import RetentionWindow
from streams.jobs.feature import Job, build_view
from streams.jobs.registry import JOBS
from streams.runtime.scheduler.job_errors import record_failure, redact_error
from streams.views.changelog_reader import ChangelogGapError

# A live job's cooldown is this multiple of its last run's CPU time, to leave most of the CPU to ingestion.
# The cap keeps results under a minute old, unless the job would then take over `MAX_CPU_SHARE` of a core.
COOLDOWN_FACTOR, MAX_COOLDOWN_S, MAX_CPU_SHARE = 20, 45, 0.1
# The delay before a retry doubles with each consecutive failure.
INITIAL_BACKOFF_S, MAX_BACKOFF_S = 5.0, 600.0

log = logging.getLogger(__name__)


class JobScheduler:
    """Runs the jobs registered for `view_path` on `namespace`, and commits their results under `lease`.

    The view and each job are built on first use, and again after a failure leaves their state unknown. If
    `is_live`, the shards retain their changelogs for the view.
    """

    def __init__(self, namespace: Namespace, view_path: str, lease: Lease, is_live: bool) -> None:
        self.namespace, self._view_path, self._lease, self._is_live = namespace, view_path, lease, is_live
        self._declarations = JOBS[view_path]
        self._retry_at = dict.fromkeys(self._declarations, 0.0)
        self.reset()

    def reset(self, cold: bool = False) -> None:
        """Discard the view and its jobs. With ``cold``, the new jobs ignore their stored results."""
        self._view: Any = None
        self._jobs: dict[str, Job] = {}
        self._due_at = dict(self._retry_at)
        self._cold_jobs = set(self._declarations) if cold else set()

    def release_view(self) -> None:
        """Discard the view, if it is built, and let the shards trim the changelog that it has not read."""
        if self._view is not None:
            self.reset()
            transaction, commits = Transaction(), [sys.maxsize] * self.namespace.settings.shards
            shards.write_reader_position(self.namespace, transaction, self._view_path, commits)
            self._commit(transaction)

    def list_due_jobs(self) -> list[str]:
        """Return the names of the jobs whose interval, cooldown or backoff has elapsed."""
        return [name for name, due_at in self._due_at.items() if due_at <= time.monotonic()]

    def run_jobs(self, names: list[str] | None = None, may_defer: bool = False) -> None:
        """Update the view, then refresh the jobs `names`.

        For None, refresh all, with no work deferred except the small changes that `may_defer` allows.
        """
        if names == [] and self._view is None:
            return
        with self._isolate_failure(list(self._declarations)):
            view, self._view = self._view, None
            if view is None:
                self._jobs.clear()
                follower = self._view_path if self._is_live else None
                view = build_view(self.namespace, self._declarations.values(), follower=follower)
            else:
                view.sync()
            self._view = view
        if self._view is not None:
            for name in self._declarations if names is None else names:
                with self._isolate_failure([name]):
                    self._run_job(name, names is None, may_defer)

    def _run_job(self, name: str, force: bool, may_defer: bool) -> None:
        transaction = Transaction()
        if name not in self._jobs:
            job_class = resolve_name(self._declarations[name].path)
            self._jobs[name] = job_class(self.namespace, self._view, name in self._cold_jobs)
            job_errors.delete_error(self.namespace, transaction, name)
        job, started_at, cpu_s = self._jobs[name], time.monotonic(), time.thread_time()
        if force and hasattr(job, "force_refresh"):
            job.force_refresh(may_defer)
        if (summary := job.refresh(transaction)) is not None:
            summary = summary | build_refresh_metadata(
                self.namespace, self._view.window, time.monotonic() - started_at
            )
            model_summaries.write_summary(self.namespace, transaction, name, summary)
        self._commit(transaction, getattr(job, "commits_in_chunks", False))
        self._cold_jobs.discard(name)
        self._retry_at[name] = 0.0
        cpu_s = time.thread_time() - cpu_s
        cooldown_s = max(min(COOLDOWN_FACTOR * cpu_s, MAX_COOLDOWN_S), cpu_s / MAX_CPU_SHARE)
        # A job that waits for slots to close sets a short interval, and gets no cooldown.
        self._due_at[name] = started_at + (
            job.interval_s if job.interval_s <= 1 else max(job.interval_s, cooldown_s)
        )

    @contextmanager
    def _isolate_failure(self, names: list[str]) -> Iterator[None]:
        """Record an exception as the failure of the jobs ``names``, and schedule their retry."""
        try:
            yield
        except FencedError, ChangelogGapError, StoreUnreachable:
            raise
        except Exception as error:
            transaction = Transaction()
            backoff_s = report_failure(self.namespace, transaction, names, error, self._is_live)
            for name in names:
                self._jobs.pop(name, None)
                self._due_at[name] = self._retry_at[name] = time.monotonic() + backoff_s
            self._commit(transaction)

    def _commit(self, transaction: Transaction, in_chunks: bool = False) -> None:
        self._lease.guard(transaction)
        if in_chunks:
            commit_in_chunks(self.namespace.store, transaction)
        else:
            self.namespace.store.commit(transaction)


def report_failure(
    namespace: Namespace, transaction: Transaction, names: list[str], error: Exception, is_live: bool
) -> float:
    """Log `error`, make `transaction` record it for the jobs `names`, and return their backoff in seconds.

    Unless `is_live`, a `CelltideError` is not logged, since the command prints it.
    """
    message = redact_error(error)
    if is_live or not isinstance(error, CelltideError):
        stack = "".join(traceback.format_tb(error.__traceback__))
        log.error("Job %s failed: %s\n%s", ", ".join(names), message, stack.rstrip())
    failure_count = record_failure(namespace, transaction, names, message)
    return min(INITIAL_BACKOFF_S * 2 ** min(failure_count - 1, 32), MAX_BACKOFF_S)


def build_refresh_metadata(
    namespace: Namespace, window: RetentionWindow, duration_s: float
) -> dict[str, Any]:
    """Return the common fields of a summary in `namespace`, for a run on `window` that took `duration_s`."""
    calendar = LocalCalendar(namespace.settings.timezone)
    return {
        "stream_time": calendar.format_time(window.stream_time) if window.stream_time else None,
        "refreshed_at": calendar.format_time(time.time()),
        "seconds": round(duration_s, 3),
    }
