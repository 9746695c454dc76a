"""The binary form of a day's two blobs in `celltide.layout.history`, and of a changelog entry's rows.

Rows are stored sorted by their *class*, the low byte of their flags. A class has the same fields empty, so
they compress about twice as fast, and into a sixth less.
"""

import numpy as np

from celltide.store.serialization import deserialize_arrays, serialize_arrays
from streams.engine.activity import ACTIVITY_DTYPE
from streams.engine.rows import ROW_DTYPE
from streams.repartition.codec import decode_records, encode_records


def encode_ordered_rows(rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return arrays from which `decode_ordered_rows` restores `rows` (ROW_DTYPE, (n,)) in their order."""
    classes = rows["flags"].astype(np.uint8)
    return {"sorted_rows": encode_records(rows).take(classes.argsort(kind="stable")), "row_classes": classes}


def decode_ordered_rows(arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Return the rows (ROW_DTYPE, (n,)) in `arrays`. Store format 1 has them in order, as ``rows``."""
    if "rows" in arrays:
        return decode_records(arrays["rows"], ROW_DTYPE)
    rows = decode_records(arrays["sorted_rows"], ROW_DTYPE)
    ranks = np.empty(len(rows), np.intp)
    ranks[arrays["row_classes"].argsort(kind="stable")] = np.arange(len(rows))
    return rows.take(ranks)


def serialize_rows(rows: np.ndarray) -> bytes:
    """Encode a day's compacted `rows` (ROW_DTYPE, (n,)), whose order has no meaning."""
    return serialize_arrays({"rows": encode_ordered_rows(rows)["sorted_rows"]})


def deserialize_rows(blob: bytes | None) -> np.ndarray:
    """Return the rows in `blob` (ROW_DTYPE, (n,)). A day that no checkpoint has written has none."""
    return decode_records(deserialize_arrays(blob)["rows"], ROW_DTYPE) if blob else np.empty(0, ROW_DTYPE)


def serialize_activity(table: np.ndarray) -> bytes:
    """Encode a day's activity `table` (ACTIVITY_DTYPE, (n,))."""
    return serialize_arrays({"activity": encode_records(table)})


def deserialize_activity(blob: bytes) -> np.ndarray:
    """Return the activity table in `blob` (ACTIVITY_DTYPE, (n,))."""
    return decode_records(deserialize_arrays(blob)["activity"], ACTIVITY_DTYPE)
