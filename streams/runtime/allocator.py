"""The process's allocators: settings for large batches, and returning freed memory to the system."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD at its highest, and M_ARENA_MAX, so that each thread
# reuses what another has freed.
_MALLOC_OPTIONS = {-1: 128 << 20, -2: 64 << 20, -3: 32 << 20, -8: 1}


def configure_allocators() -> None:
    """Reuse one batch's buffers for the next. Only a command may call this, before it imports Polars."""
    # By default, jemalloc and glibc return a large buffer to the system, and must page it in again.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:5000")
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
    # Most objects come from imports and stay alive. By default the collector rescans them often.
    gc.set_threshold(100_000)


def trim_heap() -> None:
    """Return the heap's free pages to the system. Large arrays and Polars cannot reuse them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def release_memory_afterwards() -> Iterator[None]:
    """Collect the reference cycles that the block leaves, then `trim_heap`."""
    gc.freeze()  # or the collection would scan every object that Numba and Polars import
    try:
        yield
        gc.collect()
    finally:
        gc.unfreeze()
    trim_heap()
