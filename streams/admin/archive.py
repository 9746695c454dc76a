"""The backup file: a ZIP archive, whose checksums reveal truncation and corruption.

``header.json``            `ArchiveHeader`
``hash/NAME/INDEX``        A chunk of the namespace's hash NAME
``shared/NAME/INDEX``      A chunk of the erasure list (``erased``) or of the retired keys (``retired``)
``blob/SHARD/NAME``        A history blob
``legs/SHARD/INDEX``       Committed legs that the shard had not applied yet
"""

import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import numpy as np

from celltide.errors import InvalidInputError
from celltide.layout.migration import STORE_FORMAT
from celltide.progress import track_progress
from celltide.store.serialization import deserialize_arrays, serialize_arrays

ARCHIVE_FORMAT, HEADER_MEMBER = 1, "header.json"


@dataclass
class ArchiveHeader:
    namespace: str
    created_at: str
    meta: dict[str, Any]  # the document of `celltide.layout.meta`
    expiry_times_s: dict[str, int]  # by hash name
    archive_format: int = ARCHIVE_FORMAT


class ArchiveWriter:
    """Writes an archive to `file`. It is valid only after `write_header`."""

    def __init__(self, file: BinaryIO) -> None:
        self.zip_file = zipfile.ZipFile(file, "w")

    def write_member(self, kind: str, owner: str | int, payload: bytes, name: str | None = None) -> None:
        """Add `payload` as the member `kind`/`owner`/`name`. By default, `name` is its index."""
        parts = kind, str(owner), name or str(len(self.zip_file.filelist))
        self.zip_file.writestr("/".join(quote(part, safe=":") for part in parts), payload)

    def write_fields(self, kind: str, name: str, fields: Mapping[bytes, bytes]) -> None:
        """Add `fields` of the hash `name`, under `kind`."""
        if fields:
            items = [*fields, *fields.values()]
            arrays = {
                "sizes": np.fromiter(map(len, items), np.int64),
                "bytes": np.frombuffer(b"".join(items), np.uint8),
            }
            self.write_member(kind, name, serialize_arrays(arrays))

    def write_header(self, header: ArchiveHeader) -> None:
        self.zip_file.writestr(HEADER_MEMBER, json.dumps(asdict(header)))


class ArchiveReader:
    """The archive at `path`, after a check of every checksum."""

    def __init__(self, path: Path) -> None:
        try:
            self._zip_file = zipfile.ZipFile(path)
            if corrupt_member := self._zip_file.testzip():
                raise zipfile.BadZipFile(f"the checksum of {corrupt_member} does not match")
            fields = json.loads(self._zip_file.read(HEADER_MEMBER))
            is_newer = fields["archive_format"] > ARCHIVE_FORMAT or fields["meta"]["format"] > STORE_FORMAT
        except (zipfile.BadZipFile, KeyError, ValueError, TypeError, EOFError, RuntimeError) as error:
            raise InvalidInputError(
                f"{path} is not an intact Celltide backup: {error}. Nothing was changed."
            ) from None
        if is_newer:
            raise InvalidInputError(f"{path} was written by a newer version. Upgrade Celltide.")
        self.header = ArchiveHeader(**fields)

    def read_members(self, kind: str, owner: int | None = None) -> Iterator[tuple[str, str, bytes]]:
        """Yield the owner, name and payload of each member of `kind`, or only of those of `owner`."""
        prefix = f"{kind}/" if owner is None else f"{kind}/{owner}/"
        members = [member for member in self._zip_file.namelist() if member.startswith(prefix)]
        for member in track_progress(members, f"Restoring {prefix}", "chunks"):
            _, member_owner, name = map(unquote, member.split("/"))
            yield member_owner, name, self._zip_file.read(member)

    def read_fields(self, kind: str) -> Iterator[tuple[str, dict[bytes, bytes]]]:
        """Yield the hash name and the fields of each chunk of `kind`."""
        for name, _, payload in self.read_members(kind):
            arrays = deserialize_arrays(payload)
            content, ends = arrays["bytes"].tobytes(), arrays["sizes"].cumsum().tolist()
            items = [content[start:end] for start, end in pairwise([0, *ends])]
            yield name, dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))

    def close(self) -> None:
        self._zip_file.close()
