"""Reading of files as blocks of complete lines, in bounded memory."""

import bz2
import codecs
import gzip
import lzma
import os
import sys
import zlib
from collections.abc import Generator, Iterator
from compression import zstd
from contextlib import ExitStack
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from tarfile import TarError
from typing import Any
from zipfile import BadZipFile

import numpy as np
import polars as pl

from celltide.errors import InvalidInputError
from celltide.progress import count_progress
from streams.sources.parsing.byte_scanning import find_all_bytes
from streams.sources.parsing.raw_rows import MAX_LINE_BYTES, RowErrors

CHUNK_BYTES = 1 << 18
BLOCK_BYTES = 48 << 20
BLOCK_LINES = 100_000
NEWLINE = ord("\n")
DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"BZh": bz2.open,
    b"\xfd7zX": lzma.open,
}


class LineBuffer:
    """Newline-terminated lines in one buffer. `ends` holds the byte offset after each newline."""

    def __init__(self, data: bytes, first_line_number: int = 1, ends: np.ndarray | None = None) -> None:
        self.data = data
        self.first_line_number = first_line_number
        self.bounds = np.concatenate([[0], _find_line_ends(data) if ends is None else ends])
        self.is_unterminated = False  # the source has no newline after the last line
        self.is_truncated = False  # the compressed stream ends inside the last line

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def get_line_numbers(self) -> np.ndarray:
        """Return the source line numbers, of shape (lines,)."""
        return np.arange(self.first_line_number, self.first_line_number + len(self))

    def get_raw_lines(self, rows: np.ndarray) -> list[bytes]:
        """Return the lines at the indices `rows`, without their line endings."""
        spans = zip(self.bounds[rows].tolist(), self.bounds[rows + 1].tolist(), strict=True)
        return [self.data[start : end - 1].removesuffix(b"\r") for start, end in spans]

    def slice(self, start: int, stop: int) -> LineBuffer:
        """Return the lines with indices in `[start, stop)`."""
        if start == 0 and stop >= len(self):
            return self
        bounds = self.bounds[start : stop + 1]
        part = LineBuffer(
            self.data[bounds[0] : bounds[-1]], self.first_line_number + start, bounds[1:] - bounds[0]
        )
        if stop >= len(self):
            part.is_unterminated, part.is_truncated = self.is_unterminated, self.is_truncated
        return part

    def replace_lines(self, rows: np.ndarray, texts: list[bytes]) -> bytes:
        """Return the buffer with the lines at the ascending indices `rows` replaced by `texts`."""
        view, chunks, copied_until = memoryview(self.data), [], 0
        for row, text in zip(rows.tolist(), texts, strict=True):
            chunks += [view[copied_until : self.bounds[row]], memoryview(text)]
            copied_until = self.bounds[row + 1] - 1
        return b"".join([*chunks, view[copied_until:]])

    def find_errors(self) -> RowErrors:
        """Return the errors that are detectable without parsing: overlong and truncated lines."""
        errors = RowErrors(len(self))
        too_long = np.diff(self.bounds) > MAX_LINE_BYTES + 1
        errors.add(too_long, "too_long", f"a line or message may have at most {MAX_LINE_BYTES:,} bytes")
        if self.is_truncated:
            self.reject_last_line(
                errors, "the compressed file is cut short or damaged here; the rest is missing"
            )
        return errors

    def reject_last_line(self, errors: RowErrors, detail: str) -> None:
        """Record in `errors` that the last line is truncated, with the message `detail`."""
        errors.add(np.arange(len(self)) == len(self) - 1, "truncated", detail)

    def decode_lines(self, errors: RowErrors) -> pl.Series:
        """Return each line as text, and record invalid UTF-8 in `errors`."""
        data = b"\n" + self.data  # or Polars would decompress a block that starts like an archive
        try:
            return pl.read_lines(data).to_series()[1:]
        except pl.exceptions.PolarsError:
            lines = pl.read_lines(data.decode(errors="replace").encode()).to_series()[1:]
        detail = "the text is not UTF-8; name a file's encoding with --encoding, such as cp1252 or utf-16"
        errors.add(lines.str.contains("\ufffd", literal=True), "bad_encoding", detail)
        return lines


def read_line_blocks(path: Path, encoding: str | None = None) -> Iterator[LineBuffer]:
    """Yield the lines of the plain or compressed file `path`, converted from `encoding` to UTF-8.

    Only a prefix of an overlong line is retained.
    """
    pending_chunks: list[bytes | memoryview] = []
    ends: list[np.ndarray] = []
    byte_count, line_count, first_line_number, tail, is_truncated = 0, 0, 1, b"", False
    try:
        for chunk in read_utf8_chunks(path, encoding):
            chunk_ends = _find_line_ends(chunk)
            if not len(chunk_ends):
                tail = (tail + chunk)[: MAX_LINE_BYTES + 1]
                continue
            if byte_count >= BLOCK_BYTES or line_count >= BLOCK_LINES:
                lines, pending_chunks, ends = (
                    LineBuffer(b"".join(pending_chunks), first_line_number, np.concatenate(ends)),
                    [],
                    [],
                )
                yield lines
                byte_count, line_count, first_line_number = 0, 0, first_line_number + line_count
            pending_chunks += [tail, memoryview(chunk)[: chunk_ends[-1]]]
            ends.append(chunk_ends + byte_count + len(tail))
            byte_count, line_count, tail = (
                int(ends[-1][-1]),
                line_count + len(chunk_ends),
                chunk[chunk_ends[-1] :],
            )
    except EOFError:
        is_truncated = True
    if tail or is_truncated:
        pending_chunks += [tail, b"\n"]
        ends.append(np.array([byte_count + len(tail) + 1]))
    if pending_chunks:
        lines, pending_chunks = (
            LineBuffer(b"".join(pending_chunks), first_line_number, np.concatenate(ends)),
            [],
        )
        lines.is_unterminated, lines.is_truncated = bool(tail), is_truncated
        yield lines


def _find_line_ends(data: bytes) -> np.ndarray:
    return find_all_bytes(np.frombuffer(data, np.uint8), NEWLINE) + 1


def read_utf8_chunks(path: Path, encoding: str | None) -> Iterator[bytes]:
    """Yield the contents of `path`, converted from `encoding` to UTF-8, with CR line endings as LF."""
    stream = read_chunks(path)
    if encoding:
        stream = (text.encode() for text in codecs.iterdecode(stream, encoding))
    try:
        start = next(stream, b"").removeprefix(codecs.BOM_UTF8)
        line_ending = b"\r" if b"\n" not in start and b"\r" in start[:-1] else b"\n"
        yield start.replace(line_ending, b"\n")
        yield from (chunk.replace(line_ending, b"\n") for chunk in stream) if line_ending == b"\r" else stream
    except UnicodeError:
        raise InvalidInputError(f"{path} is not in the encoding {encoding}. Check --encoding.") from None


def read_chunks(path: Path) -> Generator[bytes]:
    """Yield the decompressed bytes of `path`. Raise EOFError where a compressed stream is truncated."""
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            magic = raw.peek(4)[:4] if hasattr(raw, "peek") else b""
            file: BufferedIOBase = raw
            for signature, open_stream in DECOMPRESSORS.items():
                if magic.startswith(signature):
                    file = stack.enter_context(open_stream(raw))
            # Unlike read, read1 returns all data before the truncation point of a compressed file.
            read = file.read if file is raw else file.read1
            # Only a plain file has a size, and a position in its stored, possibly compressed, bytes.
            size = os.fstat(raw.fileno()).st_size if type(raw) is BufferedReader and raw.seekable() else 0
            set_position = stack.enter_context(count_progress(f"Reading {path.name}", size, "bytes"))
            while chunk := read(CHUNK_BYTES):
                set_position(raw.tell() if size else 0)
                yield chunk
    except (OSError, zlib.error, zstd.ZstdError, lzma.LZMAError, BadZipFile, TarError) as error:
        raise InvalidInputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
