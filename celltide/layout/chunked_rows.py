"""Arrays of shape (slots, areas) in a hash, as ``SLOT:CHUNK`` -> a row for each of the chunk's areas.

Chunk n holds the areas from n * `AREAS_PER_CHUNK` on, and numbers are little-endian. A value that starts with
`ZSTD_MAGIC` is a Zstandard frame of byte planes: the first byte of every row, then the second, and so on.
As a float32 those four bytes are negative, so no plain value starts with them.

``SLOT:CHUNK:released`` is the aggregate scope's value of a past slot, stored only where it differs.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from compression import zstd
from itertools import batched
from typing import TYPE_CHECKING

from celltide.layout.keyspace import Keyspace

if TYPE_CHECKING:
    import numpy as np

AREAS_PER_CHUNK, MAX_FIELDS_PER_READ = 512, 1024
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
RELEASE_SUFFIX = ":released"

type Fields = list[tuple[str, str]]


def list_chunks(area_count: int) -> range:
    """Return the chunks of `area_count` areas."""
    return range(-(-area_count // AREAS_PER_CHUNK))


def encode_rows(prefixes: Iterable[int | str], rows: np.ndarray, compress: bool = False) -> dict[str, bytes]:
    """Return the ``PREFIX:CHUNK`` fields of the structured array `rows`, of shape (`prefixes`, areas)."""
    import numpy as np

    row_bytes = np.ascontiguousarray(rows).view("u1").reshape(*rows.shape, rows.itemsize)
    compressor, fields = zstd.ZstdCompressor(1), {}
    for prefix, row in zip(prefixes, row_bytes, strict=True):
        for chunk in list_chunks(len(row)):
            values = row[chunk * AREAS_PER_CHUNK : (chunk + 1) * AREAS_PER_CHUNK]
            fields[f"{prefix}:{chunk}"] = (
                compressor.compress(values.T.tobytes(), compressor.FLUSH_FRAME)
                if compress
                else values.tobytes()
            )
    return fields


def select_release_fields(released: Mapping[str, bytes], current: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the fields that store `released` beside `current`. Both are results of `encode_rows`."""
    return {name + RELEASE_SUFFIX: value for name, value in released.items() if value != current[name]}


def append_release_names(names: Sequence[str]) -> list[str]:
    """Return the field `names`, followed by those of their released values."""
    return [*names, *(name + RELEASE_SUFFIX for name in names)]


def iter_encoded_values(
    keyspace: Keyspace, key: str, names: Iterable[str], is_released: bool
) -> Iterator[tuple[str, bytes | None]]:
    """Yield each of `names` with its value in the hash `key` of `keyspace`, or None.

    `is_released` selects the aggregate scope's values.
    """
    for batch in batched(names, MAX_FIELDS_PER_READ, strict=False):
        values = keyspace.store.read([(key, append_release_names(batch) if is_released else batch)])[0]
        for name in batch:
            yield name, values.get((name + RELEASE_SUFFIX).encode()) or values.get(name.encode())


def read_rows(
    keyspace: Keyspace,
    key: str,
    prefixes: Sequence[int | str],
    chunks: Sequence[int],
    fields: Fields,
    is_released: bool = False,
) -> np.ndarray:
    """Return the ``PREFIX:CHUNK`` values of the hash `key` as an array (`prefixes`, areas of `chunks`).

    `fields` gives its dtype, and `is_released` selects the aggregate scope's values. It takes several reads
    of `keyspace`, so a caller must detect a refresh between them, after which the result is invalid or
    `LookupError` is raised.
    """
    import numpy as np

    payload, row_size = bytearray(), np.dtype(fields).itemsize
    names = (f"{prefix}:{chunk}" for prefix in prefixes for chunk in chunks)
    for name, value in iter_encoded_values(keyspace, key, names, is_released):
        if value is None:
            raise KeyError(name)
        if value.startswith(ZSTD_MAGIC):
            value = np.frombuffer(zstd.decompress(value), "u1").reshape(row_size, -1).T.tobytes()
        payload += value
    return np.frombuffer(payload, fields).reshape(len(prefixes), -1)


def read_columns(
    keyspace: Keyspace,
    key: str,
    prefixes: Sequence[int | str],
    indices: np.ndarray,
    fields: Fields,
    is_released: bool = False,
) -> np.ndarray:
    """Return `read_rows` of `keyspace`, `key`, `fields` and `is_released`, as (`prefixes`, `indices`).

    The area `indices` are ascending.
    """
    import numpy as np

    if not len(indices):
        return np.empty((len(prefixes), 0), fields)
    chunks, chunk_ranks = np.unique(indices // AREAS_PER_CHUNK, return_inverse=True)
    rows = read_rows(keyspace, key, prefixes, chunks.tolist(), fields, is_released)
    if rows.shape[1] == len(indices):
        return rows
    return rows.take(chunk_ranks * AREAS_PER_CHUNK + indices % AREAS_PER_CHUNK, axis=1)
