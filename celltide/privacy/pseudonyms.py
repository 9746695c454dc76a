"""Pseudonyms and encryption under the operator's secret key.

A pseudonym is the 64-bit keyed BLAKE2b digest of a number. What must be read back, the directory of
numbers and the dead letters, is encrypted with AES-256-GCM. Each use has its own subkey.
"""

import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING

from celltide.errors import ConfigurationError

if TYPE_CHECKING:
    import numpy as np
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

NONCE_BYTES = 12
ID_SEED_LABEL = "\0ids"  # its pseudonym seeds the hash of record ids


@dataclass
class RetiredKey:
    """The pseudonym `subkey` of a replaced key, and those of its `digests` that stay in use."""

    fingerprint: str
    subkey: bytes = field(repr=False)
    digests: set[bytes] = field(repr=False)

    def compute_digest(self, identifier: str) -> bytes:
        """Return the pseudonym that `identifier` had under this key, as 8 bytes."""
        return blake2b(identifier.encode(), key=self.subkey, digest_size=8).digest()


class SecretKey:
    """The key `hex_key`, of 64 hex digits. Error messages name its `origin`."""

    def __init__(self, hex_key: str, origin: str = "CELLTIDE_KEY") -> None:
        try:
            self._key = bytes.fromhex(hex_key)
        except ValueError:
            self._key = b""
        if len(self._key) != 32:
            raise ConfigurationError(
                f"{origin} must hold 64 hex digits. Make a key with: openssl rand -hex 32"
            )
        self._keyed_hasher = blake2b(key=self._derive_subkey(b"pseudonym"), digest_size=8)
        self.fingerprint = self._derive_subkey(b"fingerprint")[:8].hex()
        self.hex_key = self._key.hex()
        self.retired_keys: list[RetiredKey] = []

    @classmethod
    def from_file(cls, path: Path, create: bool) -> SecretKey:
        """Read the key at `path`. With `create`, first generate a missing one, readable only by its owner."""
        if create and not path.exists():
            cls(secrets.token_hex(32)).write_file(path)
        try:
            return cls(path.read_text().strip(), str(path))
        except OSError as error:
            raise ConfigurationError(
                f"Cannot read the key {path}: {error.strerror}. Set CELLTIDE_KEY."
            ) from None

    def write_file(self, path: Path) -> None:
        """Write this key to `path`, readable only by its owner, unless that file exists."""
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file:
            print(self.hex_key, file=temporary_file, flush=True)
            os.fsync(temporary_file.fileno())
            with suppress(FileExistsError):
                os.link(temporary_file.name, path)  # atomic, and never replaces another process's key

    def retire(self, digests: Iterable[bytes]) -> RetiredKey:
        """Return what a successor needs to go on using the pseudonyms `digests` of this key."""
        return RetiredKey(self.fingerprint, self._derive_subkey(b"pseudonym"), set(digests))

    def _derive_subkey(self, purpose: bytes) -> bytes:
        return blake2b(key=self._key, person=purpose, digest_size=32).digest()

    def _compute_digest(self, identifier: str) -> bytes:
        for retired_key in self.retired_keys:
            if (digest := retired_key.compute_digest(identifier)) in retired_key.digests:
                return digest
        hasher = self._keyed_hasher.copy()
        hasher.update(identifier.encode())
        return hasher.digest()

    def compute_pseudonym(self, identifier: str) -> int:
        """Return the pseudonym of the normalised `identifier`."""
        return int.from_bytes(self._compute_digest(identifier))

    def compute_pseudonyms(self, identifiers: Iterable[str]) -> np.ndarray:
        """Return the pseudonyms (uint64, (n,)) of n normalised `identifiers`."""
        import numpy as np

        return np.frombuffer(b"".join(map(self._compute_digest, identifiers)), ">u8").astype(np.uint64)

    @cached_property
    def _cipher(self) -> AESGCM:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(self._derive_subkey(b"seal"))  # stored ciphertexts depend on this label

    def encrypt_bytes(self, plaintext: bytes) -> bytes:
        """Return a random nonce followed by the encryption of `plaintext`."""
        return self.encrypt_many([plaintext])[0]

    def encrypt_many(self, plaintexts: Sequence[bytes]) -> list[bytes]:
        """Apply `encrypt_bytes` to each of `plaintexts`, with one system call for all nonces."""
        random_bytes, encrypt = os.urandom(NONCE_BYTES * len(plaintexts)), self._cipher.encrypt
        nonces = (
            random_bytes[start : start + NONCE_BYTES] for start in range(0, len(random_bytes), NONCE_BYTES)
        )
        return [
            nonce + encrypt(nonce, plaintext, None)
            for nonce, plaintext in zip(nonces, plaintexts, strict=True)
        ]

    def decrypt_bytes(self, ciphertext: bytes) -> bytes:
        """Return the plaintext of `ciphertext`, a result of `encrypt_bytes`."""
        return self._cipher.decrypt(ciphertext[:NONCE_BYTES], ciphertext[NONCE_BYTES:], None)


def format_pseudonym(pseudonym: int) -> str:
    """Return `pseudonym` as users see it.

    >>> format_pseudonym(255)
    '00000000000000ff'
    """
    return f"{int(pseudonym):016x}"


def parse_pseudonym(text: str) -> int | None:
    """Return the pseudonym that `format_pseudonym` gives as `text`, or None.

    An identifier may have the same form, so check that the store knows the result.
    """
    return int(text, 16) if len(text) == 16 and re.fullmatch(r"[0-9a-f]+", text) else None
