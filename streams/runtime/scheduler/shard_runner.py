"""Running the three steps of each `ShardJob`: fit, every shard, merge.

The steps coordinate only through `celltide.layout.model_state`, so any process can run any shard. A step does
nothing unless its input has changed. A `request` is the id of a forced refresh, or "" for none; each step
records the last one that it served, so that the next step can wait for it.
"""

import hashlib
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any, TypeGuard

from celltide.errors import FencedError, StoreUnreachable
from celltide.layout import job_errors, model_summaries
from celltide.layout.model_state import Generation, ModelState, ShardProgress, StagedKeyspace
from celltide.layout.subscriber_rows import record_replacement
from celltide.namespace import Namespace
from celltide.progress import track_progress
from celltide.store import Transaction
from celltide.store.chunking import commit_in_chunks
from celltide.store.lease import Lease
from celltide.store.serialization import serialize_arrays
from streams.jobs.feature import ShardJob
from streams.jobs.registry import SHARD_JOBS
from streams.jobs.shard_context import MergeContext, ShardContext, ShardData
from streams.runtime.scheduler import job_scheduler
from streams.storage.snapshot import read_manifests
from streams.storage.stream_time_tracker import read_window

# After a step has worked, the live service pauses it for this multiple of its CPU time.
COOLDOWN_FACTOR = 30
# An ingest is small while a shard's rows are within this share of those at a job's last complete run.
MAX_DEFERRED_GROWTH = 0.01
# The prefix of generations' input versions and of revisions. Change it with the shape of any saved state.
STATE_FORMAT = "2:"


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def run_stage(
    runners: Sequence[ShardJobRunner],
    shard_ids: Iterable[int],
    lease: Lease | None,
    request: str = "",
    cold: bool = False,
    may_defer: bool = False,
    should_pause: Callable[[], bool] = bool,
) -> None:
    """Run the steps of `runners` that are due, or for a `request` all that can run, on `shard_ids`.

    The jobs must be independent, since they take each shard in turn and share its decoded data. Only the
    holder of the service `lease` fits and merges. A `cold` request starts a new generation. `may_defer` lets
    the jobs skip small changes. Once `should_pause()`, the remaining shards stay due.
    """
    if not (runners := [runner for runner in runners if not (request and runner.has_served(request))]):
        return
    namespace = runners[0].namespace
    if lease:
        for runner in runners:
            runner.run_fit_step(lease, request, cold)
    if not (request or any(runner.has_due_shard_step for runner in runners)):
        shard_ids = ()
    manifests = read_manifests(namespace) if (shard_ids := list(shard_ids)) else []
    shards = {shard_id: ShardData(namespace, shard_id, manifests[shard_id]) for shard_id in shard_ids}
    plans = [
        (runner, runner.plan_shard_step(shards.values(), lease, request, may_defer)) for runner in runners
    ]
    for shard_id in track_progress(shard_ids, ", ".join(runner.name for runner in runners), "shards"):
        if should_pause():
            return
        data = shards.pop(shard_id)
        for runner, plan in plans:
            if plan and shard_id in plan.targets:
                runner.run_shard_step(plan, data, lease, request)
        del data
    plans.clear()  # which frees the jobs' caches
    if lease:
        for runner in runners:
            runner.run_merge_step(lease, request)


@dataclass
class _ShardPlan:
    """A run of `job`. `targets` has the progress to record for each shard that remains, by shard id."""

    job: ShardJob
    generation: Generation
    may_defer: bool
    targets: dict[int, ShardProgress]


class ShardJobRunner:
    """Runs the shard job `name` of `namespace`. Unless `is_live`, the caller prints a `CelltideError`."""

    def __init__(self, namespace: Namespace, name: str, is_live: bool) -> None:
        self.namespace, self.name, self._is_live = namespace, name, is_live
        self._state = ModelState(namespace, name)
        self._due_at = dict.fromkeys(("fit", "shards", "merge"), 0.0)
        self._started_at = self._cpu_s = 0.0  # of the current step
        self._duration_s = 0.0  # of this process's steps since the last merge

    def run_steps(
        self, shard_ids: Iterable[int], lease: Lease | None, request: str = "", cold: bool = False
    ) -> None:
        """Call `run_stage` for this job alone, with `shard_ids`, `lease`, `request` and `cold`."""
        run_stage([self], shard_ids, lease, request, cold)

    def has_served(self, request: str) -> bool:
        """Return whether the job has completed or failed `request`. For "", whether it has ever done so."""
        progress = self._state.read_progress()
        if request:
            return progress.merge_request == request
        has_merged = any(revision.startswith(STATE_FORMAT) for revision in progress.merged_revisions)
        return has_merged or self.name in job_errors.read_errors(self.namespace)

    @property
    def has_due_shard_step(self) -> bool:
        return time.monotonic() >= self._due_at["shards"]

    def run_fit_step(self, lease: Lease, request: str, cold: bool) -> None:
        """Under `lease`, start a generation if the job's inputs have changed, or for a `cold` `request`."""
        self._run_step("fit", lease, request, lambda job: self._start_generation(job, lease, request, cold))

    def run_merge_step(self, lease: Lease, request: str) -> None:
        """Under `lease`, publish the shards' results if they have changed and have all served `request`."""
        self._run_step("merge", lease, request, lambda job: self._merge_shards(job, lease, request))

    def plan_shard_step(
        self, shards: Iterable[ShardData], lease: Lease | None, request: str, may_defer: bool
    ) -> _ShardPlan | None:
        """Return the plan for those of `shards` whose input has changed. See `run_stage` for the others."""
        if self._begin_step("shards", request):
            with self._isolate_failure(lease, request):
                return self._plan_shards(self._create_job(), shards, request, may_defer)
        return None

    def run_shard_step(self, plan: _ShardPlan, data: ShardData, lease: Lease | None, request: str) -> None:
        """Run `plan` on the shard `data`, under `lease` and for `request`. A failure cancels the plan."""
        remaining, plan.targets = plan.targets, {}
        with self._isolate_failure(lease, request):
            self._refresh_shard(plan, data, remaining.pop(data.shard_id))
            plan.targets = remaining
        if plan.targets is remaining and not remaining:
            self._schedule_step("shards", plan.job)

    def _create_job(self) -> ShardJob:
        return resolve_name(SHARD_JOBS[self.name].path)(self.namespace)

    def _run_step(self, step: str, lease: Lease, request: str, run: Callable[[ShardJob], bool]) -> None:
        """Call `run`, which returns whether it worked, and schedule the next call of `step`."""
        if self._begin_step(step, request):
            has_worked = False
            with self._isolate_failure(lease, request):
                has_worked = run(job := self._create_job())
            if has_worked:
                self._schedule_step(step, job)

    def _begin_step(self, step: str, request: str) -> bool:
        self._started_at, self._cpu_s = time.monotonic(), 0.0
        return not self.has_served(request) if request else self._started_at >= self._due_at[step]

    def _schedule_step(self, step: str, job: ShardJob) -> None:
        self._due_at[step] = self._started_at + max(job.interval_s, COOLDOWN_FACTOR * self._cpu_s)
        self._duration_s = 0 if step == "merge" else self._duration_s + self._cpu_s

    @contextmanager
    def _isolate_failure(self, lease: Lease | None, request: str) -> Iterator[None]:
        """Add the block's CPU time to the step's, and record an exception as the job's failure."""
        cpu_s = time.thread_time()
        try:
            yield
        except FencedError:  # by a new generation, an erasure or the shard's next owner: the step stays due
            if lease and not lease.is_held():
                raise
        except StoreUnreachable:
            raise
        except Exception as error:
            transaction = Transaction()
            backoff_s = job_scheduler.report_failure(
                self.namespace, transaction, [self.name], error, self._is_live
            )
            self._state.write_served_request(transaction, "merge", request)
            self._due_at = dict.fromkeys(self._due_at, time.monotonic() + backoff_s)
            self.namespace.store.commit(transaction)
        self._cpu_s += time.thread_time() - cpu_s

    def _start_generation(self, job: ShardJob, lease: Lease, request: str, cold: bool) -> bool:
        state, transaction = self._state, Transaction()
        if request and state.read_progress().fit_request == request:
            return False
        current = state.read_generation()
        if _has_current_format(current) and not current.is_published and not request:
            return False  # otherwise an input that keeps changing would never let one finish
        input_version = STATE_FORMAT + _compute_digest(job.get_model_version())
        if cold or not current or current.input_version != input_version:
            parameters = job.fit(transaction, cold)
            state.write_generation(transaction, Generation(secrets.token_hex(8), input_version, parameters))
            for name in job.staged_keys:
                transaction.delete_key(state.build_staging_key(name))
        state.write_served_request(transaction, "fit", request)
        state.require_generation(transaction, current)
        lease.guard(transaction)
        self.namespace.store.commit(transaction)
        return True

    def _plan_shards(
        self, job: ShardJob, shards: Iterable[ShardData], request: str, may_defer: bool
    ) -> _ShardPlan | None:
        state, transaction = self._state, Transaction()
        progress = state.read_progress()  # first, so that the generation is at least as new
        generation = state.read_generation()
        if not _has_current_format(generation) or (request and progress.fit_request != request):
            return None
        dependency_versions, targets = [self._read_dependency_versions(), job.get_input_version()], {}
        today = read_window(self.namespace).today
        for data in shards:
            previous = progress.shards[data.shard_id]
            day_versions = {str(day): version for day, version in data.day_versions.items()}
            input_version = _compute_digest([generation.id, day_versions, dependency_versions])
            is_incomplete = previous.has_failed or (previous.has_deferred and not may_defer)
            if is_incomplete or previous.input_version != input_version:
                baseline = today, sum(data.manifest.row_counts_by_day[day] for day in data.day_versions)
                targets[data.shard_id] = ShardProgress(
                    generation.id, input_version, day_versions, request=request, baseline=baseline
                )
            elif request and previous.request != request:
                state.write_shard_progress(transaction, data.shard_id, replace(previous, request=request))
        if transaction.operations:
            state.require_generation(transaction, generation)
            self.namespace.store.commit(transaction)
        return _ShardPlan(job, generation, may_defer, targets) if targets else None

    def _read_dependency_versions(self) -> list[Any]:
        summaries = model_summaries.read_model_summaries(self.namespace)
        return [
            ModelState(self.namespace, name).read_progress().merged_revisions
            if name in SHARD_JOBS
            else summaries.get(name)
            for name in SHARD_JOBS[self.name].after
        ]

    def _refresh_shard(self, plan: _ShardPlan, data: ShardData, target: ShardProgress) -> None:
        """Run `plan` on the shard `data`. `target` is in the last commit, so that a crash repeats the run."""
        state, store, transaction = self._state, self.namespace.store, Transaction()
        job, generation, shard_id = plan.job, plan.generation, data.shard_id
        shard_lease = state.build_lease(shard_id)
        shard_lease.take_over(transaction)
        state.require_generation(transaction, generation)
        store.commit(transaction)
        previous = state.read_shard_progress(shard_id)
        shard = self._build_context(plan, data, previous, target)

        def begin_transaction() -> Transaction:
            transaction = Transaction()
            shard_lease.guard(transaction)
            state.require_generation(transaction, generation)
            return transaction

        try:
            summary = job.refresh_shard(shard, transaction := begin_transaction())
        except Exception:  # the flag keeps the merge from clearing the job's error
            state.write_shard_progress(
                transaction := begin_transaction(), shard_id, replace(previous, has_failed=True)
            )
            store.commit(transaction)
            raise
        if shard.new_state is not None or shard.is_new_generation:
            payload = b"" if shard.new_state is None else serialize_arrays(shard.new_state)
            state.write_shard_state(transaction, shard_id, payload)
        has_changed = summary is not None or shard.is_new_generation
        target = replace(
            target,
            revision=STATE_FORMAT + secrets.token_hex(8) if has_changed else previous.revision,
            summary=(summary or {}) if has_changed else previous.summary,
            request=target.request or previous.request,
            has_deferred=shard.has_deferred,
            baseline=previous.baseline if shard.has_deferred else target.baseline,
        )
        state.write_shard_progress(transaction, shard_id, target)
        commit_in_chunks(store, transaction)

    def _build_context(
        self, plan: _ShardPlan, data: ShardData, previous: ShardProgress, target: ShardProgress
    ) -> ShardContext:
        job, generation, day_versions = plan.job, plan.generation, target.day_versions
        is_new_generation = previous.generation_id != generation.id
        (old_day, old_row_count), (day, row_count) = previous.baseline, target.baseline
        is_small_change = (
            day == old_day and abs(row_count - old_row_count) < MAX_DEFERRED_GROWTH * old_row_count
        )
        old_versions = {} if is_new_generation else previous.day_versions
        staged_keys = () if generation.is_published else job.staged_keys
        return ShardContext(
            self.namespace,
            self.name,
            data.shard_id,
            read_window(self.namespace),
            generation.parameters,
            StagedKeyspace(self.namespace, self._state, staged_keys),
            is_new_generation,
            days=sorted(map(int, day_versions)),
            changed_days=sorted(int(day) for day, _ in day_versions.items() - old_versions.items()),
            expired_days=sorted(map(int, old_versions.keys() - day_versions.keys())),
            data=data,
            can_defer=plan.may_defer and is_small_change and not (is_new_generation or previous.has_failed),
        )

    def _merge_shards(self, job: ShardJob, lease: Lease, request: str) -> bool:
        namespace, state, started_at = self.namespace, self._state, time.monotonic()
        generation, progress, transaction = state.read_generation(), state.read_progress(), Transaction()
        if not _has_current_format(generation) or any(
            shard.generation_id != generation.id or shard.has_failed or (request and shard.request != request)
            for shard in progress.shards
        ):
            return False
        revisions = [shard.revision for shard in progress.shards]
        needs_merge = revisions != progress.merged_revisions or self.name in job_errors.read_errors(namespace)
        if needs_merge:
            shards = MergeContext(
                namespace,
                self.name,
                generation.parameters,
                not generation.is_published,
                [shard.summary for shard in progress.shards],
                [
                    index
                    for index, revision in enumerate(revisions)
                    if revision not in progress.merged_revisions
                ],
            )
            if (summary := job.merge(shards, transaction)) is not None:
                duration_s = self._duration_s + time.monotonic() - started_at
                metadata = job_scheduler.build_refresh_metadata(namespace, read_window(namespace), duration_s)
                model_summaries.write_summary(namespace, transaction, self.name, summary | metadata)
            state.write_merged_revisions(transaction, revisions)
            job_errors.delete_error(namespace, transaction, self.name)
        if not generation.is_published:
            for name in job.staged_keys:
                transaction.rename_key(state.build_staging_key(name), namespace.build_key(name))
                record_replacement(namespace, transaction, name)
            state.write_generation(transaction, replace(generation, is_published=True))
        state.write_served_request(transaction, "merge", request)
        state.require_generation(transaction, generation)
        lease.guard(transaction)
        namespace.store.commit(transaction)
        return needs_merge


def _has_current_format(generation: Generation | None) -> TypeGuard[Generation]:
    return generation is not None and generation.input_version.startswith(STATE_FORMAT)
