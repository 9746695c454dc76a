"""Kafka's record batches (format 2), decoded into and encoded from one buffer of values.

A client library's object per message would cost more than all of a worker's other processing.
"""

import struct
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from aiokafka import codec
from crc32c import crc32c

from models.kernels import kernel, primitive_kernel
from streams.kafka.errors import CorruptBatchError, DataLossError

# Base offset, length, leader epoch, format, checksum; then what the checksum covers: attributes, last offset
# delta, first and last timestamp, producer id, epoch and sequence, and the number of records.
_HEADER_PREFIX, _CHECKSUMMED_HEADER = struct.Struct(">qiibI"), struct.Struct(">hiqqqhii")
_BATCH_HEADER = struct.Struct(_HEADER_PREFIX.format + _CHECKSUMMED_HEADER.format[1:])
_LOG_OVERHEAD_BYTES = 12
_CODEC_MASK, _TRANSACTIONAL_FLAG, _CONTROL_FLAG = 0x07, 0x10, 0x20
_DECOMPRESSORS = {1: codec.gzip_decode, 2: codec.snappy_decode, 3: codec.lz4_decode, 4: codec.zstd_decode}
# The origin header is a message's only header: the header count, the sized key and an eight-byte value.
_ORIGIN_HEADER_PREFIX, _NO_HEADERS, _ORIGIN_HEADER_BYTES = b"\x02\x10celltide\x10", b"\0", 8
_SCHEMA_ID_KEY = np.frombuffer(b"__value_schema_id", np.uint8)
_RECORD_OVERHEAD_BYTES = 20 + len(_ORIGIN_HEADER_PREFIX) + _ORIGIN_HEADER_BYTES
MAX_BATCH_BYTES = 900_000  # under a broker's default limit
OFFSET_BITS = 48
MAX_OFFSET = (1 << OFFSET_BITS) - 1


@dataclass
class MessageBuffer:
    """Messages' values in one buffer, each followed by a newline. A tombstone is an empty value."""

    data: np.ndarray
    ends: np.ndarray  # just past each newline

    @classmethod
    def from_payloads(cls, values: Sequence[bytes]) -> MessageBuffer:
        """Return a buffer of `values`.

        >>> buffer = MessageBuffer.from_payloads([b"ab", b""])
        >>> buffer.ends.tolist(), list(buffer)
        ([3, 4], [b'ab', b''])
        """
        data = np.frombuffer(b"\n".join([*values, b""]), np.uint8)
        return cls(data, np.cumsum([len(value) + 1 for value in values], dtype=np.int64))

    @classmethod
    def concat(cls, buffers: Sequence[MessageBuffer]) -> MessageBuffer:
        """Return the messages of `buffers`, in order."""
        starts = np.cumsum([0, *(len(buffer.data) for buffer in buffers)])
        ends = [buffer.ends + start for buffer, start in zip(buffers, starts, strict=False)]
        return cls(np.concatenate([buffer.data for buffer in buffers]), np.concatenate(ends))

    def __len__(self) -> int:
        return len(self.ends)

    def __iter__(self) -> Iterator[bytes]:
        ends = self.ends.tolist()
        return (self.data[start : end - 1].tobytes() for start, end in zip([0, *ends], ends, strict=False))

    def slice(self, start_index: int, stop_index: int) -> MessageBuffer:
        """Return a view of the messages in `[start_index, stop_index)`."""
        start, ends = self.ends[start_index - 1] if start_index else 0, self.ends[start_index:stop_index]
        return MessageBuffer(self.data[start : ends[-1] if len(ends) else start], ends - start)

    def filter(self, mask: np.ndarray) -> MessageBuffer:
        """Return the messages selected by the boolean `mask`, of shape (message_count,)."""
        if mask.all():
            return self
        sizes = np.diff(self.ends, prepend=0)
        return MessageBuffer(self.data[np.repeat(mask, sizes)], np.cumsum(sizes[mask]))

    def iter_batches(self) -> Iterator[MessageBuffer]:
        """Yield consecutive slices that each fit one record batch."""
        sizes = self.ends + _RECORD_OVERHEAD_BYTES * np.arange(1, len(self) + 1)
        start_index = 0
        while start_index < len(self):
            limit = MAX_BATCH_BYTES + (sizes[start_index - 1] if start_index else 0)
            stop_index = max(start_index + 1, int(np.searchsorted(sizes, limit)))
            yield self.slice(start_index, stop_index)
            start_index = stop_index


class EpochSpan(NamedTuple):
    """The offsets `[start_offset, end_offset)` last read from a partition, and their leader epoch."""

    epoch: int
    start_offset: int
    end_offset: int


def read_first_epoch(log: bytes) -> int | None:
    """Return the leader epoch of the first record batch in `log`, or None if it has no complete header."""
    return _HEADER_PREFIX.unpack_from(log)[2] if len(log) >= _HEADER_PREFIX.size else None


class RecordBatchDecoder:
    """Collects the committed messages of one topic's partitions, and extends their `epoch_spans`."""

    def __init__(self, epoch_spans: Mapping[int, EpochSpan]) -> None:
        self.epoch_spans = dict(epoch_spans)  # by partition; `add_partition_log` extends them
        # For each log: a buffer of uncompressed batches, and a row for each. See `_decode_records`.
        self._logs: list[tuple[bytes, np.ndarray]] = []

    def add_partition_log(
        self,
        partition: int,
        log: bytes,
        offset_range: range,
        aborted: Iterable[tuple[int, int]],
        max_bytes: int,
    ) -> int:
        """Add `offset_range` from `log`, the fetched bytes of `partition`. Return the next offset to fetch.

        `aborted` lists (producer id, first offset) for the aborted transactions that overlap `log`. Reading
        stops once `max_bytes` have been decompressed.
        """
        pending_aborts, aborted_producers = sorted(aborted, key=lambda entry: -entry[1]), set()
        view, cursor, next_offset, partition_bits = (
            memoryview(log),
            0,
            offset_range.start,
            partition << OFFSET_BITS,
        )
        decompressed_bodies, spans, buffer_size = [], [], len(log)
        position_bounds = partition_bits + offset_range.start, partition_bits + offset_range.stop
        last_epoch, epoch_start, _ = self.epoch_spans.get(partition, (-1, 0, 0))
        while cursor + _BATCH_HEADER.size <= len(log) and next_offset < offset_range.stop and max_bytes > 0:
            header = _BATCH_HEADER.unpack_from(log, cursor)
            (
                base_offset,
                length,
                epoch,
                magic,
                checksum,
                attributes,
                last_delta,
                _,
                _,
                producer_id,
                _,
                _,
                count,
            ) = header
            end = cursor + _LOG_OVERHEAD_BYTES + length
            if end > len(log):  # a fetch may end in the middle of a batch
                break
            if magic != 2 or crc32c(view[cursor + _HEADER_PREFIX.size : end]) != checksum:
                raise CorruptBatchError(
                    f"the batch at offset {base_offset} is corrupt, or older than Kafka 0.11"
                )
            if base_offset > next_offset or count <= last_delta:
                raise DataLossError(
                    f"partition {partition} lacks offsets between {next_offset} and"
                    f" {base_offset + last_delta}, which log compaction has deleted. Use a topic with"
                    " cleanup.policy=delete, or skip the compacted offsets with `celltide replay --from`"
                )
            if epoch != last_epoch:
                last_epoch, epoch_start = epoch, base_offset
            while pending_aborts and pending_aborts[-1][1] <= base_offset + last_delta:
                aborted_producers.add(pending_aborts.pop()[0])
            if attributes & _CONTROL_FLAG:  # the marker that ends a transaction
                aborted_producers.discard(producer_id)
            elif not (attributes & _TRANSACTIONAL_FLAG and producer_id in aborted_producers):
                body_start, body_end = cursor + _BATCH_HEADER.size, end
                if attributes & _CODEC_MASK:
                    decompressed_bodies.append(_DECOMPRESSORS[attributes & _CODEC_MASK](log[body_start:end]))
                    body_start, body_end = buffer_size, buffer_size + len(decompressed_bodies[-1])
                    buffer_size = body_end
                spans.append((body_start, body_end, count, partition_bits + base_offset, *position_bounds))
                max_bytes -= body_end - body_start
            cursor, next_offset = end, max(next_offset, base_offset + last_delta + 1)
        if spans:  # joining a single buffer does not copy it
            self._logs.append((b"".join([log, *decompressed_bodies]), np.array(spans, np.int64)))
        next_offset = min(next_offset, offset_range.stop)
        if cursor and last_epoch >= 0:
            self.epoch_spans[partition] = EpochSpan(last_epoch, epoch_start, next_offset)
        return next_offset

    def decode_messages(self) -> tuple[MessageBuffer, np.ndarray, np.ndarray]:
        """Return the values, their positions and their origin headers (0 if absent).

        Both arrays are int64 of shape (message_count,). A position is `partition << OFFSET_BITS | offset`.
        Confluent's schema id header is prepended to its value, which gives the equivalent prefix framing.
        """
        data = np.empty(sum(int((spans[:, 1] - spans[:, 0]).sum()) for _, spans in self._logs), np.uint8)
        ends, positions, origins = np.empty((3, sum(spans[:, 2].sum() for _, spans in self._logs)), np.int64)
        header_prefix, count = np.frombuffer(_ORIGIN_HEADER_PREFIX, np.uint8), 0
        for buffer, spans in self._logs:
            bodies = np.frombuffer(buffer, np.uint8)
            count = _decode_records(bodies, spans, header_prefix, count, data, ends, positions, origins)
            if count < 0:
                raise CorruptBatchError(
                    f"the batch at offset {spans[~count, 3] & MAX_OFFSET} has a broken record"
                )
        return (
            MessageBuffer(data[: ends[count - 1] if count else 0], ends[:count]),
            positions[:count],
            origins[:count],
        )


def encode_record_batch(
    values: MessageBuffer, producer: tuple[int, int], sequence: int, origin: int
) -> bytes:
    """Encode `values` as one batch of `producer` (id, epoch), from `sequence`, with the header `origin`.

    Its timestamp is the wall time, since retention would soon delete a batch dated in the past.
    """
    body = np.empty(len(values.data) + _RECORD_OVERHEAD_BYTES * len(values), np.uint8)
    data = values.data.view()
    data.flags.writeable = False  # one signature for the kernel
    headers = np.frombuffer(
        _ORIGIN_HEADER_PREFIX + origin.to_bytes(_ORIGIN_HEADER_BYTES) if origin else _NO_HEADERS, np.uint8
    )
    body = body[: _encode_records(data, values.ends, headers, body)]
    now_ms = int(time.time() * 1000)
    checksummed_header = _CHECKSUMMED_HEADER.pack(
        0, len(values) - 1, now_ms, now_ms, *producer, sequence, len(values)
    )
    length = _BATCH_HEADER.size - _LOG_OVERHEAD_BYTES + len(body)
    return b"".join(
        [
            _HEADER_PREFIX.pack(0, length, -1, 2, crc32c(body.data, crc32c(checksummed_header))),
            checksummed_header,
            body.data,
        ]
    )


@primitive_kernel
def _read_varint(data: np.ndarray, cursor: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while 0 <= cursor < end:
        byte = int(data[cursor])
        cursor += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return (value >> 1) ^ -(value & 1), cursor
        shift += 7
    return 0, end + 1


@primitive_kernel
def _read_origin_header(headers: np.ndarray, header_prefix: np.ndarray) -> int:
    origin = 0
    if len(headers) == len(header_prefix) + _ORIGIN_HEADER_BYTES:
        for cursor in range(len(headers)):
            if cursor >= len(header_prefix):
                origin = origin << 8 | headers[cursor]
            elif headers[cursor] != header_prefix[cursor]:
                break
    return origin


@kernel
def _find_schema_id(bodies: np.ndarray, cursor: int, end: int) -> tuple[int, int]:
    """Return the start and size of the last schema id among the headers from `cursor` to `end`."""
    id_start = id_size = 0
    _, cursor = _read_varint(bodies, cursor, end)
    while cursor < end:
        key_size, key_start = _read_varint(bodies, cursor, end)
        size, value_start = _read_varint(bodies, key_start + max(key_size, 0), end)
        cursor = value_start + max(size, 0)
        if not value_start <= cursor <= end:
            break
        is_match = key_size == len(_SCHEMA_ID_KEY) and size > 0 and bodies[value_start] <= 1
        for index in range(key_size if is_match else 0):
            is_match &= bodies[key_start + index] == _SCHEMA_ID_KEY[index]
        if is_match:
            id_start, id_size = value_start, size
    return id_start, id_size


@kernel
def _decode_records(
    bodies: np.ndarray,
    spans: np.ndarray,
    header_prefix: np.ndarray,
    count: int,
    data: np.ndarray,
    ends: np.ndarray,
    positions: np.ndarray,
    origins: np.ndarray,
) -> int:
    """Append to the `count` messages in `data`. Return the new count, or the complement of a broken batch.

    A row of `spans` has a batch's start and end in `bodies`, its record count, its base position, and the
    half-open range of the positions to read.
    """
    output_size = ends[count - 1] if count else 0
    for batch in range(len(spans)):
        start, end = spans[batch, 0], spans[batch, 1]
        for _ in range(spans[batch, 2]):
            length, cursor = _read_varint(bodies, start, end)
            start = cursor + length
            _, cursor = _read_varint(bodies, cursor + 1, end)  # attributes, then the timestamp
            delta, cursor = _read_varint(bodies, cursor, end)
            key_size, cursor = _read_varint(bodies, cursor, end)
            size, cursor = _read_varint(bodies, cursor + max(key_size, 0), end)
            size = max(size, 0)
            if not cursor <= cursor + size < start <= end:
                return ~batch
            position = spans[batch, 3] + delta
            if spans[batch, 4] <= position < spans[batch, 5]:
                if size and start - cursor - size > len(_SCHEMA_ID_KEY):
                    id_start, id_size = _find_schema_id(bodies, cursor + size, start)
                    for index in range(id_size):
                        data[output_size + index] = bodies[id_start + index]
                    output_size += id_size
                source, target = bodies[cursor : cursor + size], data[output_size : output_size + size]
                for index in range(size):
                    target[index] = source[index]
                output_size += size + 1
                data[output_size - 1] = 10
                ends[count], positions[count] = output_size, position
                origins[count] = _read_origin_header(bodies[cursor + size : start], header_prefix)
                count += 1
    return count


@kernel
def _write_varint(body: np.ndarray, cursor: int, value: int) -> int:
    value <<= 1
    while value > 127:
        body[cursor] = value & 127 | 128
        value >>= 7
        cursor += 1
    body[cursor] = value
    return cursor + 1


@kernel
def _encode_records(data: np.ndarray, ends: np.ndarray, headers: np.ndarray, body: np.ndarray) -> int:
    cursor = start = 0
    for record_index in range(len(ends)):
        size = ends[record_index] - start - 1
        # The length comes first, so the two varints inside are written once just to measure them.
        varint_bytes = _write_varint(body, _write_varint(body, cursor, record_index), size) - cursor
        cursor = _write_varint(body, cursor, varint_bytes + size + 3 + len(headers))
        body[cursor] = body[cursor + 1] = 0  # attributes and timestamp
        cursor = _write_varint(body, cursor + 2, record_index)
        body[cursor] = 1  # no key
        cursor = _write_varint(body, cursor + 1, size)
        source, target = data[start : start + size], body[cursor : cursor + size]
        for index in range(size):
            target[index] = source[index]
        for index in range(len(headers)):
            body[cursor + size + index] = headers[index]
        cursor, start = cursor + size + len(headers), ends[record_index]
    return cursor
