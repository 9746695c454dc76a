"""Sending files to a topic, as native JSON messages."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from celltide.settings import Settings
from streams.kafka.admin import AdminClient
from streams.kafka.batch_client import BatchClient
from streams.kafka.record_batches import MessageBuffer
from streams.runtime.replay_throttle import ReplayThrottle
from streams.sources.data_sets import find_data_set
from streams.sources.files import expand_paths, read_file
from streams.sources.messages import encode_messages
from streams.sources.origin_header import NATIVE_ORIGIN, get_rejection_origin
from streams.sources.parsed import ParsedBatch

THROTTLE_INTERVAL_S = 0.05
MESSAGES_PER_CHUNK = 500  # small, so that event time advances at about the same rate in every partition


class RoundRobinProducer:
    """Distributes messages over the `partition_count` partitions of `topic`, through `client`."""

    def __init__(self, client: BatchClient, topic: str, partition_count: int) -> None:
        self._client, self._topic, self._partition_count = client, topic, partition_count
        self._next_partition = 0

    def send(self, values: MessageBuffer, origin: int = 0) -> None:
        """Send `values`, with the origin header `origin` unless it is 0."""
        chunks: dict[int, list[MessageBuffer]] = {}
        for start_index in range(0, len(values), MESSAGES_PER_CHUNK):
            chunks.setdefault(self._next_partition, []).append(
                values.slice(start_index, start_index + MESSAGES_PER_CHUNK)
            )
            self._next_partition = (self._next_partition + 1) % self._partition_count
        self._client.send(
            self._topic,
            {
                partition: MessageBuffer.concat(partition_chunks)
                for partition, partition_chunks in chunks.items()
            },
            origin,
        )


def produce_files(
    settings: Settings,
    paths: Iterable[Path],
    topic: str,
    partition_count: int = 4,
    speed: float | None = None,
) -> Iterator[int]:
    """Send `paths`, read with `settings`, to `topic`, and yield the message count of each step.

    A missing topic is created with `partition_count` partitions. `speed` throttles to that multiple of real
    time.
    """
    with AdminClient(settings) as admin, BatchClient(settings) as client:
        producer = None
        for values, origin in encode_files(settings, paths, speed):
            producer = producer or RoundRobinProducer(
                client, topic, len(admin.ensure_topic(topic, partition_count).partitions)
            )
            producer.send(values, origin)
            yield len(values)


def encode_files(
    settings: Settings, paths: Iterable[Path], speed: float | None = None
) -> Iterator[tuple[MessageBuffer, int]]:
    """Yield `(values, origin)` for `paths`, read with `settings` and throttled to `speed` if given.

    A rejected row is passed on unchanged, to become a dead letter. Its origin identifies the reason.
    """
    throttle = ReplayThrottle(speed) if speed else None
    for path in expand_paths(paths):
        data_set = find_data_set(path)
        part_name = "" if data_set == path else path.absolute().relative_to(data_set).as_posix()
        for parsed in read_file(path, settings, time.time()):
            values = MessageBuffer.from_payloads(encode_messages(parsed, part_name))
            for chunk in _throttle_messages(values, parsed, throttle) if throttle else [values]:
                yield chunk, NATIVE_ORIGIN
            for (reason,), rows in parsed.rejected.group_by("reason", maintain_order=True):
                yield MessageBuffer.from_payloads(rows["text"].to_list()), get_rejection_origin(reason)


def _throttle_messages(
    values: MessageBuffer, parsed: ParsedBatch, throttle: ReplayThrottle
) -> Iterator[MessageBuffer]:
    times = np.concatenate([parsed.records["time"].to_numpy(), parsed.totals["time"].to_numpy()])
    sorted_times, sent_count = np.sort(times), 0
    while sent_count < len(times):
        due_count = int(
            np.searchsorted(
                sorted_times,
                throttle.get_due_time(sorted_times[sent_count] if sent_count else times[0]),
                "right",
            )
        )
        if due_count > sent_count:
            yield values.slice(sent_count, due_count)
            sent_count = due_count
        time.sleep(THROTTLE_INTERVAL_S)
