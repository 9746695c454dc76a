"""The leader's view of the feed: it advances the watermark and reports the rate and the lag."""

import time
from collections import deque

from celltide.layout import clock, heartbeats, topics
from celltide.layout.leases import build_leader_lease
from celltide.namespace import Namespace
from celltide.records import SLOT_S
from celltide.store import Transaction
from streams.kafka.admin import AdminClient
from streams.repartition.producer import get_repartition_topic
from streams.runtime import topic_binding, watermark_generator
from streams.storage.stream_time_tracker import read_window
from streams.storage.watermark import advance_watermark

POLL_INTERVAL_S = 0.5
RATE_SAMPLE_COUNT = 20


class WatermarkTracker:
    """Advances the watermark of `namespace` for one leader term, from the end offsets in `admin`.

    It covers every input topic that is not retired, whether or not a worker reads it. The feed status
    reports `leader_runs_models`.
    """

    def __init__(self, namespace: Namespace, admin: AdminClient, leader_runs_models: bool = True) -> None:
        self._namespace, self._admin, self._leader_runs_models = namespace, admin, leader_runs_models
        self._lease = build_leader_lease(namespace)
        topic_binding.check_store(namespace)
        transaction = Transaction()
        self._lease.take_over(transaction)
        namespace.store.commit(transaction)
        state = clock.read_state(namespace)
        self._generator = watermark_generator.WatermarkGenerator(
            namespace.settings.slot_delay_s,
            watermark_generator.INITIAL_DELAY_S if state.delay_s is None else state.delay_s,
            watermark_generator.MIN_IDLE_TIMEOUT_S if state.idle_timeout_s is None else state.idle_timeout_s,
        )
        self._rate_samples: deque[tuple[float, int]] = deque(maxlen=RATE_SAMPLE_COUNT)

    def update_watermark(self) -> None:
        """Commit the watermark and the feed status. Raises `FencedError` if the leader's lease is lost."""
        namespace, transaction = self._namespace, Transaction()
        progress, lag = self._read_progress(transaction)
        if progress.stream_time_s:
            advance_watermark(
                namespace, transaction, self._generator.update_watermark(progress), progress.stream_time_s
            )
        clock.write_delay(namespace, transaction, self._generator.delay_s)
        clock.write_idle_timeout(namespace, transaction, int(self._generator.idle_timeout_s))
        self._write_feed_status(transaction, progress.input_message_count - lag, lag)
        self._lease.renew(transaction)
        namespace.store.commit(transaction)

    def _read_progress(self, transaction: Transaction) -> tuple[watermark_generator.ProgressSnapshot, int]:
        namespace, repartition_topic = self._namespace, get_repartition_topic(self._namespace)
        input_topics = topic_binding.list_active_topics(namespace)
        stream_time_s = read_window(namespace).stream_time
        offsets, event_times, counts = topics.read_input_progress(
            namespace, [*input_topics, repartition_topic]
        )
        lagging_event_times, message_count, lag = [], 0, 0
        for topic in input_topics:
            end_offsets = topic_binding.get_end_offsets(self._admin, topic)
            lags = topic_binding.get_partition_lags(end_offsets, offsets[topic])
            message_count += sum(end_offsets.values())
            lag += sum(lags.values())
            lagging_event_times += [event_times[topic].get(partition) for partition in lags]
        min_event_time_s = min([stream_time_s, *filter(None, lagging_event_times)])
        min_slot = min_event_time_s // SLOT_S - watermark_generator.TRACKED_SLOT_COUNT
        topics.delete_input_counts(namespace, transaction, [slot for slot in counts if slot < min_slot])
        return watermark_generator.ProgressSnapshot(
            time.time(),
            stream_time_s,
            counts,
            offsets[repartition_topic],
            lagging_event_times,
            message_count,
            topic_binding.get_end_offsets(self._admin, repartition_topic),
        ), lag

    def _write_feed_status(self, transaction: Transaction, read_count: int, lag: int) -> None:
        self._rate_samples.append((now_s := time.monotonic(), read_count))
        first_time_s, first_count = self._rate_samples[0]
        rate = max(read_count - first_count, 0) / max(now_s - first_time_s, POLL_INTERVAL_S)
        worker_ids = heartbeats.read_heartbeats(self._namespace).keys()
        live_workers = heartbeats.read_live_workers(self._namespace)
        heartbeats.write_feed_status(
            self._namespace, transaction, rate, lag, len(live_workers), self._leader_runs_models
        )
        heartbeats.delete_heartbeats(self._namespace, transaction, worker_ids - live_workers.keys())
