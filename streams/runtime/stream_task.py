"""The fetch, process and commit loop of one assignment. A replay is a task that is assigned everything."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from celltide.errors import StoreUnreachable
from celltide.layout import heartbeats, topics
from celltide.layout.producer_sessions import close_session, read_session_states
from celltide.namespace import Namespace
from celltide.store import Transaction
from streams.engine.legs import Legs
from streams.kafka.admin import AdminClient
from streams.kafka.batch_client import BatchClient, EpochSpans, FetchResult, Offsets
from streams.kafka.errors import KafkaUnreachableError, MissingOffsetError
from streams.kafka.record_batches import MAX_OFFSET
from streams.repartition.producer import RepartitionProducer
from streams.repartition.transaction_log import ProducerSession
from streams.runtime import leader_epochs, topic_binding
from streams.runtime.expiry import preserve_expiring_tables
from streams.runtime.repartition_consumer import RepartitionConsumer
from streams.runtime.scheduler.job_errors import redact_error
from streams.runtime.source_stage import SourceStage
from streams.storage.shard_set import ShardSet

FETCH_BYTES = 24 << 20  # below the size at which a buffer is no longer reused; see allocator.py
# With this much unread, a task has a backlog, and saves work by committing less often.
BACKLOG_THRESHOLD_BYTES = 4 << 20
BACKLOG_COMMIT_INTERVAL_S = 3.0
IDLE_COMMIT_INTERVAL_S = 1.0
FETCH_MAX_WAIT_S = 0.1
TOPIC_CHECK_INTERVAL_S = 2.0

log = logging.getLogger(__name__)


@dataclass
class TaskMetrics:
    message_count: int = 0
    commit_count: int = 0
    commit_duration_s: float = 0.0


class StreamTask:
    """Runs `source_stage` and the assigned shards of `namespace` on one thread, through `client` and `admin`.

    Legs for its own shards bypass the repartition topic, and are committed with their input offsets. When any
    method raises, uncommitted state is invalid: call `assign_partitions` again.
    """

    def __init__(
        self, namespace: Namespace, source_stage: SourceStage, client: BatchClient, admin: AdminClient
    ) -> None:
        self.source_stage, self.shard_set = source_stage, ShardSet(namespace)
        self.repartition_consumer = RepartitionConsumer(namespace, self.shard_set, ())
        self.worker_id: str | None = None  # only a worker reads the repartition topic and sends heartbeats
        self.stop_offsets: dict[str, Offsets] = {}  # where a replay ends
        self.fetch_bytes = FETCH_BYTES
        self.has_backlog = False
        self.has_uncommitted_backlog = False  # from a backlog's first batch until its last is committed
        self.committed_offsets: dict[str, Offsets] = {}
        self.metrics = TaskMetrics()
        # The commit timeout counts from this monotonic time too, which is infinite while tables are stored.
        self.tables_preserved_at, self._preserved_first_day = 0.0, 0
        self._namespace, self._client, self._admin = namespace, client, admin
        self._session: ProducerSession | None = None
        self._epoch_spans: dict[str, EpochSpans] = {}
        self._shard_ids: tuple[int, ...] = ()
        self._active_topics = source_stage.topics
        self._is_dirty = self._has_repartition_backlog = False
        self._committed_at = self._topics_checked_at = 0.0

    def assign_partitions(self, assignment: topic_binding.Assignment) -> None:
        """Open a producer session that owns `assignment`, and resume from the store."""
        topic_binding.check_store(self._namespace)
        self._namespace.store.check_durability()
        self._check_topics()
        previous_session, opening_transaction = self._session, Transaction()
        session = ProducerSession(self._namespace, opening_transaction)
        if previous_session:
            close_session(self._namespace, opening_transaction, previous_session.session_id)
        self.source_stage.claim_partitions(assignment.partitions, session, opening_transaction)
        self._namespace.store.commit(opening_transaction)
        are_commits_intact = (
            not previous_session
            or read_session_states(self._namespace, [previous_session.session_id])[
                previous_session.session_id
            ].commit_count
            == previous_session.commit_count
        )
        self.source_stage.restore_offsets(are_commits_intact and not self._is_dirty)
        if self._is_dirty:
            self.shard_set = ShardSet(self._namespace)
        for shard_id in self.shard_set.shards.keys() - assignment.shards:
            self.shard_set.release_shard(shard_id)
        self._session, self._transaction = session, Transaction()
        self._is_dirty, self.committed_offsets = False, {}
        self._producer = RepartitionProducer(self._namespace, self._client, session)
        self._shard_ids = assignment.shards
        for shard_id in assignment.shards:
            self.shard_set.acquire_shard(shard_id)
        self.repartition_consumer = RepartitionConsumer(
            self._namespace, self.shard_set, assignment.shards if self.worker_id else ()
        )
        self._load_epoch_spans()

    def _load_epoch_spans(self) -> None:
        self._epoch_spans = {}
        for topic, offsets in (
            *((topic, self.source_stage.next_offsets[topic]) for topic in self._active_topics),
            (self.repartition_consumer.topic, self.repartition_consumer.next_offsets),
        ):
            if offsets:
                leader_epochs.check_truncation(self._namespace, self._client, topic)
                spans = leader_epochs.load_epoch_spans(self._namespace, topic)
                self._epoch_spans[topic] = {
                    partition: spans[partition] for partition in spans.keys() & offsets
                }

    def run_step(self) -> None:
        """Process one batch, and commit if the commit interval has elapsed."""
        self.process_batch()
        elapsed_s = time.monotonic() - self._committed_at
        if elapsed_s >= (
            BACKLOG_COMMIT_INTERVAL_S if self.has_backlog else 0 if self._is_dirty else IDLE_COMMIT_INTERVAL_S
        ):
            self.commit(write_behind=self.has_backlog)

    def process_batch(self) -> None:
        """Fetch once, send the legs of other tasks' shards, and apply those of this task's."""
        input_results, repartition_result = self._fetch_messages()
        message_count = sum(len(result.messages) for result in input_results.values())
        self._is_dirty |= bool(message_count)
        self.metrics.message_count += message_count
        legs_by_shard = self.source_stage.process_messages(input_results, self._transaction)
        self._producer.send_legs(
            {shard_id: legs for shard_id, legs in legs_by_shard.items() if shard_id not in self._shard_ids}
        )
        was_dirty, self._is_dirty = self._is_dirty, True  # this changes the shards' commit metadata
        local_legs = self.repartition_consumer.process_messages(repartition_result)
        self._is_dirty = was_dirty or bool(local_legs)
        for shard_id in legs_by_shard.keys() & self._shard_ids:
            local_legs[shard_id].append(legs_by_shard[shard_id])
        if local_legs:
            self.shard_set.apply({shard_id: Legs.concat(parts) for shard_id, parts in local_legs.items()})

    def _fetch_messages(self) -> tuple[dict[str, FetchResult], FetchResult]:
        consumer = self.repartition_consumer
        # While our shards lag, reading more input would only lengthen the repartition topic's backlog.
        start_offsets = {
            topic: {
                partition: offset
                for partition, offset in self.source_stage.next_offsets[topic].items()
                if offset < self.stop_offsets.get(topic, {}).get(partition, MAX_OFFSET)
                and not self._has_repartition_backlog
            }
            for topic in self._active_topics
        } | {consumer.topic: consumer.next_offsets}
        with self._diagnose_data_loss(start_offsets):
            results = self._client.fetch(
                start_offsets, self.fetch_bytes, FETCH_MAX_WAIT_S, self.stop_offsets, self._epoch_spans
            )
        self._epoch_spans |= {topic: result.epoch_spans for topic, result in results.items()}
        self.has_backlog = self._has_repartition_backlog or any(
            _has_backlog(result) for result in results.values()
        )
        self.has_uncommitted_backlog |= self.has_backlog
        repartition_result = results.pop(consumer.topic)
        self._has_repartition_backlog = _has_backlog(repartition_result)
        return results, repartition_result

    def commit(self, write_behind: bool = False) -> None:
        """Commit everything processed since the last commit, in one fenced store transaction.

        `process_batch` has already added the counters and dead letters to the transaction, and Kafka has
        acknowledged every repartition message, whose header names this commit's number. `write_behind`
        defers updates of feature rows; see `ShardSet.commit`.

        1. Periodically verify that no topic was deleted or recreated, and notice retired ones. Store the
           deferred mobility tables whose records this commit expires.
        2. Add the input offsets, conditional on still holding each partition's lease.
        3. Confirm the upstream messages that were applied, and detect any that the broker lost.
        4. Add the repartition offsets, conditional on the upstream session states that were acted on.
        5. Add the leader epochs, which reveal a later log truncation.
        6. Increment the session's commit count, conditional on the session being open and its previous commit
           being present. This makes its repartition messages visible to their consumers.
        7. Add the heartbeat and the shards' changes, conditional on each shard's fencing token, and execute
           the transaction. This is the commit point: a failure before it loses only uncommitted work.
        8. Raise `DataLossError` if step 3 found a loss, since the commit proves that this task is not stale.
           Otherwise expose `committed_offsets`, which the worker copies to Kafka for lag tools only.

        Raises `FencedError` if a precondition fails. After `StoreUnreachable` the outcome is unknown, and
        `assign_partitions` resumes from whatever the store holds.
        """
        assert self._session
        if time.monotonic() - self._topics_checked_at > TOPIC_CHECK_INTERVAL_S:
            self._check_topics()
        self._preserve_expiring_tables()
        started_at = time.monotonic()
        transaction, self._transaction, self._is_dirty = self._transaction, Transaction(), True
        self.source_stage.prepare_commit(transaction)
        loss_error = self.repartition_consumer.confirm_sent_messages(transaction)
        self.repartition_consumer.prepare_commit(transaction, self._session)
        for topic, spans in self._epoch_spans.items():
            topics.write_epoch_spans(self._namespace, transaction, topic, spans)
        self._session.add_commit(transaction)
        if self.worker_id:
            heartbeats.record_heartbeat(
                self._namespace, transaction, self.worker_id, self.source_stage.topics
            )
        self.shard_set.commit(transaction, write_behind=write_behind)
        if loss_error:
            raise loss_error
        self._is_dirty, self._committed_at = False, time.monotonic()
        self.has_uncommitted_backlog = self.has_backlog
        self.committed_offsets = {
            **{topic: dict(self.source_stage.next_offsets[topic]) for topic in self._active_topics},
            self.repartition_consumer.topic: self.repartition_consumer.resolved_offsets,
        }
        self.metrics.commit_count += 1
        self.metrics.commit_duration_s += self._committed_at - started_at

    def _preserve_expiring_tables(self) -> None:
        window = self.shard_set.time_tracker.window
        if window.first_day > self._preserved_first_day:
            self.tables_preserved_at = math.inf
            try:
                preserve_expiring_tables(self._namespace, window)
            except StoreUnreachable:
                raise
            except Exception as error:  # counting must not stop for a model's failure
                log.error("Cannot store the expiring mobility tables: %s", redact_error(error))
            finally:
                self.tables_preserved_at = time.monotonic()
            self._preserved_first_day = window.first_day

    def _check_topics(self) -> None:
        if self.worker_id:
            retired_topics = topics.list_retired_topics(self._namespace)
            self._active_topics = [topic for topic in self.source_stage.topics if topic not in retired_topics]
        repartition_topics = [self.repartition_consumer.topic] if self.worker_id else []
        topic_binding.check_topics(self._namespace, self._admin, self._active_topics + repartition_topics)
        self._topics_checked_at = time.monotonic()

    @contextmanager
    def _diagnose_data_loss(self, start_offsets: dict[str, Offsets]) -> Iterator[None]:
        try:
            yield
        except KafkaUnreachableError:
            self._check_topics()  # a deleted topic's partitions only look unavailable
            raise
        except MissingOffsetError as error:
            self._check_topics()
            for topic in start_offsets.keys() & {*self._active_topics, self.repartition_consumer.topic}:
                # The stored offsets decide: a fenced task's own may have been consumed and deleted.
                committed_offsets = topics.OFFSETS.read_values(self._namespace, topic)
                if offsets := {
                    partition: committed_offsets.get(partition, 0) for partition in start_offsets[topic]
                }:
                    leader_epochs.check_truncation(self._namespace, self._client, topic)
                    topic_binding.check_offsets(self._admin, topic, offsets)
            raise KafkaUnreachableError(str(error)) from None


def _has_backlog(result: FetchResult) -> bool:
    """Return whether `BACKLOG_THRESHOLD_BYTES` remain unread, estimated from the sizes in `result`."""
    unread_count = sum(
        max(end - result.next_offsets[partition], 0) for partition, end in result.end_offsets.items()
    )
    return unread_count * len(result.messages.data) > BACKLOG_THRESHOLD_BYTES * len(result.messages)
