"""Running the jobs: once, or as a service for as long as workers run.

Every worker's service runs the shard jobs of its own shards. The leader's holds the service lease, which
permits all other publishing. It also writes a heartbeat, so that `refresh` sends it a request instead of
taking the lease over.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Protocol

from celltide.errors import FencedError, JobFailedError, StoreUnreachable
from celltide.layout import job_errors, model_state, refresh_requests, shards
from celltide.layout.leases import build_batch_lease, build_service_lease
from celltide.layout.model_summaries import read_model_summaries
from celltide.layout.refresh_requests import HEARTBEAT_TIMEOUT_S, is_service_running
from celltide.namespace import Namespace
from celltide.progress import track_progress
from celltide.store import Transaction
from celltide.store.lease import Lease
from streams.jobs.feature import ACTIVITY_VIEW
from streams.jobs.registry import JOBS, SHARD_JOBS, group_into_stages
from streams.runtime.allocator import release_memory_afterwards, trim_heap
from streams.runtime.scheduler.job_scheduler import JobScheduler
from streams.runtime.scheduler.role import ServiceRole
from streams.runtime.scheduler.shard_runner import ShardJobRunner, run_stage
from streams.storage.stream_time_tracker import read_window
from streams.views.changelog_reader import ChangelogGapError

POLL_INTERVAL_S, SYNC_INTERVAL_S, HEARTBEAT_INTERVAL_S = 0.1, 2.0, 1.0
# While its worker has a backlog, a service postpones its jobs for at most this long. It releases the views
# sooner, since loading a checkpoint costs less than following the changelog.
MAX_POSTPONEMENT_S, VIEW_RELEASE_DELAY_S = 600.0, 10.0
# A worker reports no backlog before its first fetch, and the watermark follows a backlog's last commit.
BACKLOG_SETTLING_S = 1.0
# A new leader's other jobs wait for its first forecast, for at most this long, since they share the GIL.
MAX_FORECAST_PRIORITY_S = 15.0
# Forecasts are postponed only while stream time is this far behind, so that their slots have already passed.
MIN_POSTPONED_FORECAST_LAG_S = 3600.0
# Shorter runs of jobs keep their freed memory, for the next run to reuse.
MIN_TRIMMED_RUN_CPU_S = 2.0
SHARD_JOBS_FIELD = "shard_jobs"  # completes a request as a root view does
log = logging.getLogger(__name__)


class StopEvent(Protocol):
    def wait(self, timeout: float) -> bool: ...


def refresh_models(
    namespace: Namespace, cold: bool = False, may_defer: bool = False
) -> dict[str, dict[str, Any]]:
    """Update every model of `namespace`, from scratch if `cold`, and return their summaries.

    With `may_defer`, as after an ingest, the jobs may leave small changes to a later refresh.
    Raises `JobFailedError` if a job fails, after all the others have run.
    """
    while not request_live_refresh(namespace, cold):
        # A worker's service that starts meanwhile fences this process, and then serves the request.
        with build_batch_lease(namespace).hold(), suppress(FencedError):
            transaction = Transaction()
            heartbeat_s = refresh_requests.require_heartbeat(namespace, transaction)
            if time.time() - heartbeat_s >= HEARTBEAT_TIMEOUT_S:
                _run_all_jobs(namespace, _take_over_service(namespace, transaction), cold, may_defer)
                break
    if errors := job_errors.read_errors(namespace):
        raise JobFailedError("\n".join(job_errors.describe_errors(errors)))
    return read_model_summaries(namespace)


def _run_all_jobs(namespace: Namespace, lease: Lease, cold: bool, may_defer: bool) -> None:
    for view_path in track_progress(JOBS, "Forecasts and demographics", "stages"):
        with release_memory_afterwards():
            scheduler = JobScheduler(namespace, view_path, lease, is_live=False)
            scheduler.reset(cold)
            scheduler.run_jobs(may_defer=may_defer)
            scheduler.reset()
    request = secrets.token_hex(8)
    for stage in track_progress(list(group_into_stages(SHARD_JOBS)), "Shard jobs", "stages"):
        runners = [ShardJobRunner(namespace, name, is_live=False) for name in stage]
        while not all(runner.has_served(request) for runner in runners):  # again only after a fenced step
            run_stage(runners, range(namespace.settings.shards), lease, request, cold, may_defer)
        trim_heap()


def run_model_service(
    namespace: Namespace, stop: StopEvent, get_role: Callable[[], ServiceRole] = ServiceRole
) -> None:
    """Refresh the models of `namespace` in the role that `get_role` returns, until `stop` is set.

    A service can become the leader's, but not cease to be. It raises `FencedError` when another takes over.
    """
    _ModelService(namespace, get_role).run(stop)


class _ModelService:
    """Two threads for the shard jobs, by urgency, and, on the leader, one for each root view."""

    def __init__(self, namespace: Namespace, get_role: Callable[[], ServiceRole]) -> None:
        self._namespace, self._get_role = namespace, get_role
        self._lease: Lease | None = None
        self._shutdown = threading.Event()
        self._bulk_lock = threading.Lock()  # serializes the jobs that are not urgent, to bound their memory
        self._backlog_seen_at, self._forecast_priority_until = time.monotonic(), 0.0
        self._has_request = False  # polled once for all the threads

    def run(self, stop: StopEvent) -> None:
        with ThreadPoolExecutor(len(JOBS) + 2, "models") as pool:
            futures = [pool.submit(self._run_shard_jobs, is_urgent) for is_urgent in (False, True)]
            heartbeat_due_at = 0.0
            try:
                while not wait(futures, 0, FIRST_EXCEPTION).done:
                    if self._get_role().has_backlog:
                        self._backlog_seen_at = time.monotonic()
                    if not self._lease and self._get_role().is_leader:
                        self._forecast_priority_until = time.monotonic() + MAX_FORECAST_PRIORITY_S
                        transaction = Transaction()
                        refresh_requests.write_heartbeat(self._namespace, transaction, time.time())
                        self._lease = lease = _take_over_service(self._namespace, transaction)
                        futures += [pool.submit(self._run_view_jobs, path, lease) for path in JOBS]
                    if time.monotonic() >= heartbeat_due_at:
                        heartbeat_due_at = time.monotonic() + HEARTBEAT_INTERVAL_S
                        self._write_heartbeat(time.time())
                    self._poll_requests()
                    if stop.wait(POLL_INTERVAL_S):
                        break
            finally:
                self._shutdown.set()
        self._write_heartbeat(0)
        for future in futures:
            future.result()

    def _poll_requests(self) -> None:
        with suppress(StoreUnreachable):  # which the heartbeat reports
            fields = [*JOBS, SHARD_JOBS_FIELD]
            self._has_request = refresh_requests.read_pending_request(self._namespace, fields) is not None

    def _read_request(self, field: str) -> bytes | None:
        """Return the request that `field`, a root view or `SHARD_JOBS_FIELD`, has yet to complete, if any."""
        return refresh_requests.read_pending_request(self._namespace, [field]) if self._has_request else None

    def _write_heartbeat(self, time_s: float) -> None:
        """A `time_s` of 0 signals shutdown, after which the shards retain no changelog for the service."""
        namespace, transaction = self._namespace, Transaction()
        model_state.write_owner_heartbeat(namespace, transaction, self._get_role().shard_ids, time_s)
        if self._lease:
            self._lease.guard(transaction)
            refresh_requests.write_heartbeat(namespace, transaction, time_s)
            if not time_s:
                shards.delete_reader_positions(namespace, transaction)
        try:
            namespace.store.commit(transaction)
        except StoreUnreachable as error:
            log.warning("%s", error)

    def _run_view_jobs(self, view_path: str, lease: Lease) -> None:
        synced_at, unpaused_at = 0.0, time.monotonic()
        scheduler = JobScheduler(self._namespace, view_path, lease, is_live=True)
        while not self._shutdown.wait(POLL_INTERVAL_S):
            if view_path != ACTIVITY_VIEW and self._is_forecast_pending():
                continue
            try:
                request = self._read_request(view_path)
                if not request and self._should_postpone(unpaused_at) and not self._is_urgent(view_path):
                    if time.monotonic() > unpaused_at + VIEW_RELEASE_DELAY_S:
                        scheduler.release_view()
                    if view_path == ACTIVITY_VIEW and self._is_forecast_pending():  # it has not begun yet
                        self._forecast_priority_until = time.monotonic() + MAX_FORECAST_PRIORITY_S
                    continue
                if request and refresh_requests.is_cold(request):
                    scheduler.reset(cold=True)
                due_jobs = None if request else scheduler.list_due_jobs()
                if due_jobs != [] or time.monotonic() > synced_at + SYNC_INTERVAL_S:
                    synced_at = time.monotonic()
                    with self._run_exclusively(is_urgent=view_path == ACTIVITY_VIEW or due_jobs == []):
                        scheduler.run_jobs(due_jobs)
                if request:
                    self._write_completion(view_path, request)
                if view_path == ACTIVITY_VIEW:
                    self._forecast_priority_until = 0.0
                unpaused_at = time.monotonic()
            except ChangelogGapError:
                scheduler.reset()
            except StoreUnreachable as error:
                log.warning("%s", error)
                scheduler.reset()  # a job cannot know whether its last commit was applied
                self._shutdown.wait(1.0)

    def _run_shard_jobs(self, is_urgent: bool) -> None:
        runners = {name: ShardJobRunner(self._namespace, name, is_live=True) for name in SHARD_JOBS}
        polled_at = time.monotonic()
        while not self._shutdown.wait(POLL_INTERVAL_S):
            try:
                request = self._read_request(SHARD_JOBS_FIELD)
                is_due = time.monotonic() > polled_at + SYNC_INTERVAL_S
                if (request or is_due) and not self._should_pause(request, polled_at):
                    self._poll_shard_jobs(runners, request, is_urgent, polled_at)
                    polled_at = time.monotonic()
            except StoreUnreachable as error:
                log.warning("%s", error)
                self._shutdown.wait(1.0)

    def _poll_shard_jobs(
        self, runners: dict[str, ShardJobRunner], request: bytes | None, is_urgent: bool, polled_at: float
    ) -> None:
        namespace, lease, request_id = self._namespace, self._lease, (request or b"").decode()
        shard_ids = set(self._get_role().shard_ids)
        if lease:  # the leader stands in for a worker that has died, or that runs no models
            owned_shard_ids = model_state.read_owned_shards(namespace, HEARTBEAT_TIMEOUT_S)
            shard_ids |= set(range(namespace.settings.shards)) - owned_shard_ids

        def has_served(name: str) -> bool:
            if name in runners:
                return runners[name].has_served(request_id)
            view_paths = [path for path, jobs in JOBS.items() if name in jobs]
            return not request or not refresh_requests.read_pending_request(namespace, view_paths)

        cold = request is not None and refresh_requests.is_cold(request)
        should_pause = partial(self._should_pause, request, polled_at)
        for stage in group_into_stages(SHARD_JOBS):
            if SHARD_JOBS[stage[0]].is_urgent == is_urgent and not should_pause():
                ready = [runners[name] for name in stage if all(map(has_served, SHARD_JOBS[name].after))]
                with self._run_exclusively(is_urgent):
                    run_stage(ready, sorted(shard_ids), lease, request_id, cold, should_pause=should_pause)
        if lease and request and not is_urgent and all(map(has_served, runners)):
            self._write_completion(SHARD_JOBS_FIELD, request)

    @contextmanager
    def _run_exclusively(self, is_urgent: bool) -> Iterator[None]:
        with nullcontext() if is_urgent else self._bulk_lock:
            cpu_s = time.thread_time()
            yield
            if time.thread_time() > cpu_s + MIN_TRIMMED_RUN_CPU_S:
                trim_heap()

    def _should_pause(self, request: bytes | None, last_run_at: float) -> bool:
        return self._is_forecast_pending() or (not request and self._should_postpone(last_run_at))

    def _is_forecast_pending(self) -> bool:
        return time.monotonic() < self._forecast_priority_until

    def _should_postpone(self, last_run_at: float) -> bool:
        has_backlog = (
            self._get_role().has_backlog or time.monotonic() < self._backlog_seen_at + BACKLOG_SETTLING_S
        )
        return has_backlog and time.monotonic() < last_run_at + MAX_POSTPONEMENT_S

    def _is_urgent(self, view_path: str) -> bool:
        return (
            view_path == ACTIVITY_VIEW
            and time.time() - read_window(self._namespace).stream_time < MIN_POSTPONED_FORECAST_LAG_S
        )

    def _write_completion(self, field: str, request: bytes) -> None:
        transaction = Transaction()
        refresh_requests.write_completion(self._namespace, transaction, field, request)
        self._namespace.store.commit(transaction)


def _take_over_service(namespace: Namespace, transaction: Transaction) -> Lease:
    lease = build_service_lease(namespace)
    lease.take_over(transaction)
    shards.delete_reader_positions(namespace, transaction)
    namespace.store.commit(transaction)
    return lease


def request_live_refresh(namespace: Namespace, cold: bool) -> bool:
    """Ask the live service of `namespace` to refresh, from scratch if `cold`, and wait until it has.

    Return False if there is no service, or if it stops first.
    """
    own_request = None
    while is_service_running(namespace):
        pending_request = refresh_requests.read_pending_request(namespace, [*JOBS, SHARD_JOBS_FIELD])
        if own_request and pending_request != own_request:
            return True
        if not own_request and not pending_request:
            transaction = Transaction()
            own_request = refresh_requests.write_request(namespace, transaction, cold)
            namespace.store.commit(transaction)
        time.sleep(POLL_INTERVAL_S)
    return False
