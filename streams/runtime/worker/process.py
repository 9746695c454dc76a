"""A worker process: the consumer group and a watchdog on the main thread, and the stream task on another."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, replace

from celltide.errors import InvalidArgumentError, InvalidStateError
from celltide.layout import heartbeats
from celltide.layout.topics import list_retired_topics
from celltide.namespace import Namespace
from celltide.store import Transaction
from streams.kafka.admin import AdminClient
from streams.kafka.batch_client import BatchClient
from streams.kafka.errors import RETRIABLE_ERRORS, CommitTimeoutError, PartitionUnavailableError
from streams.kafka.group import ConsumerGroup, GroupError, create_leader_topic
from streams.repartition.producer import get_repartition_topic
from streams.runtime import topic_binding
from streams.runtime.input_topics import TopicFormats
from streams.runtime.source_stage import SourceStage
from streams.runtime.stream_task import StreamTask
from streams.runtime.worker import metrics
from streams.runtime.worker.leader import LeaderThread
from streams.runtime.worker.stream_thread import StreamThread

TOPIC_CREATION_TIMEOUT_S = 30
# Well within the group's 60 s rebalance timeout. After it, fencing keeps the counts exact.
REVOCATION_TIMEOUT_S = 20
SHUTDOWN_TIMEOUT_S = 5

log = logging.getLogger(__name__)


@dataclass
class WorkerOptions:
    topic_formats: TopicFormats
    run_models: bool
    output_topic: str | None
    metrics_host: str
    metrics_port: int
    session_timeout_s: float
    commit_timeout_s: float


def run_stream_worker(namespace: Namespace, options: WorkerOptions) -> None:
    """Run a worker of `namespace` with `options` until SIGTERM or SIGINT.

    Raises `DataLossError` if records are lost, and `CommitTimeoutError` if nothing is committed for too long.
    """
    admin = AdminClient(namespace.settings)
    options = _drop_retired_topics(namespace, options)
    # This validates the formats, so it precedes the binding, after which the watermark awaits a topic.
    source_stage = SourceStage(namespace, options.topic_formats)
    _prepare_topics(namespace, admin, options)
    namespace.persist_model_settings()
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        loop.run_until_complete(StreamWorker(namespace, admin, source_stage, options).run())
    except GroupError:
        # A deleted topic can crash Faust's group membership before the task notices the deletion.
        with AdminClient(namespace.settings) as diagnostic_admin:
            topics = [*options.topic_formats, get_repartition_topic(namespace)]
            topic_binding.check_topics(namespace, diagnostic_admin, topics)
        raise


def _drop_retired_topics(namespace: Namespace, options: WorkerOptions) -> WorkerOptions:
    """A supervisor restarts a worker with its old flags, which must not undo a retirement."""
    formats = dict(options.topic_formats)
    for topic in sorted(list_retired_topics(namespace) & formats.keys()):
        message = f"The topic {topic} is retired. To read it again, run `celltide topics resume {topic}`."
        del formats[topic]
        if not formats:
            raise InvalidStateError(message)
        log.warning(message)
    return replace(options, topic_formats=formats)


def _prepare_topics(namespace: Namespace, admin: AdminClient, options: WorkerOptions) -> None:
    if options.output_topic in (*options.topic_formats, *topic_binding.list_input_topics(namespace)):
        raise InvalidArgumentError("The output topic must not be an input topic.")
    timeout_s = min(TOPIC_CREATION_TIMEOUT_S, options.commit_timeout_s)
    deadline = time.monotonic() + timeout_s
    for topic in options.topic_formats:
        if not admin.describe_topic(topic):
            log.info("Waiting up to %.0f s for the topic %s to be created.", timeout_s, topic)
            while not admin.describe_topic(topic) and time.monotonic() < deadline:
                time.sleep(0.2)
        topic_binding.check_topics(namespace, admin, [topic])
        topic_binding.require_topic(admin, topic)
    for topic in options.topic_formats:
        _bind_when_available(namespace, admin, topic, options.commit_timeout_s)
    create_leader_topic(admin, topic_binding.get_group_id(namespace))
    if options.output_topic:
        admin.ensure_topic(options.output_topic, 1)


def _bind_when_available(namespace: Namespace, admin: AdminClient, topic: str, timeout_s: float) -> None:
    """Binding reads every partition's start offset, so it retries until all have leaders."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return topic_binding.bind_worker_topics(namespace, admin, topic)
        except PartitionUnavailableError as error:
            if time.monotonic() > deadline:
                raise
            log.warning("Retrying. %s", error)


class StreamWorker:
    """The threads and group membership of one worker of `namespace`, with `admin` and `options`.

    `source_stage` decodes its input.
    """

    def __init__(
        self, namespace: Namespace, admin: AdminClient, source_stage: SourceStage, options: WorkerOptions
    ) -> None:
        self._namespace, self._options = namespace, options
        self._task = StreamTask(namespace, source_stage, BatchClient(namespace.settings), admin)
        self._worker_id = self._task.worker_id = (
            f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        )
        self._stream_thread = StreamThread(self._task, self._is_member)
        self._leader_thread = LeaderThread(
            namespace, options.run_models, options.output_topic, self._is_member
        )

    async def run(self) -> None:
        """Start the threads and supervise them until a signal or a fatal error."""
        options, stop = self._options, asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
        self._group = ConsumerGroup(
            self._namespace.settings,
            topic_binding.get_group_id(self._namespace),
            [get_repartition_topic(self._namespace), *options.topic_formats],
            options.session_timeout_s,
            self._on_partitions_revoked,
            self._on_partitions_assigned,
        )
        address = metrics.start_metrics_server(
            self._namespace,
            self._stream_thread,
            self._leader_thread,
            options.metrics_host,
            options.metrics_port,
        )
        log.info("Metrics and health are at %s.", address)
        transaction = Transaction()  # from now on, an ingest goes through the workers
        heartbeats.record_heartbeat(self._namespace, transaction, self._worker_id, options.topic_formats)
        self._namespace.store.commit(transaction)
        self._stream_thread.start()
        self._leader_thread.start()
        tasks = [
            asyncio.create_task(awaitable) for awaitable in (self._group.start(), self._publish_offsets())
        ]
        try:
            while not stop.is_set():
                self._check_health(tasks)
                await _await_with_timeout(0.2, stop.wait())
        finally:
            await self._shut_down()

    def _is_member(self) -> bool:
        return self._group.is_member()

    def _check_health(self, tasks: list[asyncio.Task]) -> None:
        for task in tasks:
            if task.done():
                task.result()
        if error := self._stream_thread.fatal_error or self._leader_thread.fatal_error:
            raise error
        self._group.raise_if_failed()
        progress_at = max(self._stream_thread.last_commit_at, self._task.tables_preserved_at)
        if time.monotonic() - progress_at > self._options.commit_timeout_s:
            raise CommitTimeoutError(
                f"Nothing was committed for {self._options.commit_timeout_s:g} s (--patience)."
                f" Task state: {self._stream_thread.status_message}"
            )
        self._leader_thread.has_backlog = self._task.has_uncommitted_backlog
        if assignment := self._stream_thread.target_assignment:  # a rebalance does not end the model service
            self._leader_thread.is_leader = self._group.is_leader
            self._leader_thread.shard_ids = assignment.shards

    async def _on_partitions_revoked(self) -> None:
        if self._stream_thread.target_assignment:
            log.info("The group is rebalancing.")
        await self._release_assignment()

    def _on_partitions_assigned(self, shard_ids: tuple[int, ...], *partitions: tuple[int, ...]) -> None:
        self._stream_thread.target_assignment = topic_binding.Assignment(partitions, shard_ids)

    async def _release_assignment(self) -> None:
        """Wait for the task to commit, so that shards which are reassigned to it need no reload."""
        self._stream_thread.target_assignment, deadline = None, time.monotonic() + REVOCATION_TIMEOUT_S
        while self._stream_thread.active_assignment and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def _publish_offsets(self) -> None:
        while True:
            await asyncio.sleep(1)
            if (
                self._stream_thread.active_assignment
                and self._stream_thread.active_assignment is self._stream_thread.target_assignment
            ):
                await self._group.publish_offsets(self._task.committed_offsets)

    async def _shut_down(self) -> None:
        self._leader_thread.request_stop()
        self._stream_thread.request_stop()
        await self._release_assignment()
        if self._task.committed_offsets:
            await _await_with_timeout(
                SHUTDOWN_TIMEOUT_S, self._group.publish_offsets(self._task.committed_offsets)
            )
        await _await_with_timeout(SHUTDOWN_TIMEOUT_S, self._group.stop())
        await asyncio.to_thread(self._leader_thread.join, SHUTDOWN_TIMEOUT_S)
        transaction = Transaction()
        heartbeats.delete_heartbeats(self._namespace, transaction, [self._worker_id])
        with suppress(*RETRIABLE_ERRORS):
            await _await_with_timeout(
                SHUTDOWN_TIMEOUT_S, asyncio.to_thread(self._namespace.store.commit, transaction)
            )


async def _await_with_timeout(timeout_s: float, awaitable: Awaitable) -> None:
    """Wait at most `timeout_s` for `awaitable`, and not for its cancellation, which Faust shields."""
    task = asyncio.ensure_future(awaitable)
    if (await asyncio.wait([task], timeout=timeout_s))[0]:
        task.result()
    else:
        task.cancel()
