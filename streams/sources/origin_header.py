"""The origin header of messages that Celltide produces to an input topic, and decoding by origin."""

from zlib import crc32

import numpy as np
import polars as pl

from celltide.layout.meta import ORIGIN_ID_KEY
from celltide.namespace import Namespace
from celltide.rejection_reasons import REJECTION_EXPLANATIONS
from streams.kafka.batch_client import FetchResult
from streams.sources.encodings.decoder import MultiEncodingDecoder, merge_batches
from streams.sources.parsed import ParsedBatch

# `produce` has applied its file's format already, so the reader's own must not be applied on top.
NATIVE_ORIGIN = 1
_NATIVE_SETTINGS: dict[str, object] = {
    "format": "native",
    "formats": {},
    "time_origin": None,
    "decimal": None,
}


def get_rejection_origin(reason: str) -> int:
    """Return the origin of a file's row that `produce` rejected for `reason` and sends unchanged."""
    return crc32(reason.encode())


_REASONS_BY_ORIGIN = {get_rejection_origin(reason): reason for reason in REJECTION_EXPLANATIONS}


def get_resend_origin(namespace: Namespace, is_native: bool = False) -> int:
    """Return the origin of unchanged dead letters resent by `namespace`. Other namespaces skip them.

    With `is_native` they are read as native, whatever their topic's format.
    """
    return (int(namespace.meta.get(ORIGIN_ID_KEY) or namespace.meta["id"], 16) >> 1 | 2) ^ is_native


class OriginAwareDecoder:
    """Reads each message of `namespace` as `format_name` or as native, according to its origin header."""

    def __init__(self, namespace: Namespace, format_name: str) -> None:
        self._namespace = namespace
        self._decoders = [
            MultiEncodingDecoder(namespace.settings.model_copy(update=changes))
            for changes in ({"format": format_name}, _NATIVE_SETTINGS)
        ]

    def decode(self, fetch_result: FetchResult, now_s: float) -> ParsedBatch:
        """Decode this namespace's messages in `fetch_result`, in order. `now_s` is in epoch seconds.

        The rejections gain the column `is_native`, so that they are resent as they came.
        """
        origins, parts = fetch_result.origin_headers, []
        is_rejected_row = origins > NATIVE_ORIGIN  # rarely true, so the look-up below is nearly free
        is_rejected_row[is_rejected_row] = np.isin(origins[is_rejected_row], list(_REASONS_BY_ORIGIN))
        origins = np.where(is_rejected_row, 0, origins)
        for is_native, decoder in zip((False, True), self._decoders, strict=True):
            mask = origins == get_resend_origin(self._namespace, is_native)
            mask |= origins == (NATIVE_ORIGIN if is_native else 0)
            if mask.any():
                parsed = decoder.decode(
                    fetch_result.messages.filter(mask), fetch_result.positions[mask], now_s
                )
                parsed.rejected = parsed.rejected.with_columns(is_native=is_native)
                parts.append(parsed)
        parsed = merge_batches(parts)
        if is_rejected_row.any():
            parsed.rejected = _restore_reasons(
                parsed.rejected,
                fetch_result.positions[is_rejected_row],
                fetch_result.origin_headers[is_rejected_row],
            )
        return parsed


def _restore_reasons(rejected: pl.DataFrame, positions: np.ndarray, origins: np.ndarray) -> pl.DataFrame:
    """Replace `bad_json` in `rejected` at `positions` with the reasons in `origins`, both of shape (rows,).

    A delimited row is not JSON, which says nothing about why its file's reader rejected it.
    """
    reasons = pl.Series(origins).replace_strict(_REASONS_BY_ORIGIN)
    file_reason = pl.col("position").replace_strict(pl.Series(positions), reasons, default=None)
    is_replaced = (pl.col("reason") == "bad_json") & (file_reason != "bad_json")
    return rejected.with_columns(
        reason=pl.when(is_replaced).then(file_reason).otherwise("reason"),
        detail=pl.when(is_replaced).then(file_reason.replace(REJECTION_EXPLANATIONS)).otherwise("detail"),
    )
