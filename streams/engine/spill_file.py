"""Arrays in an unnamed temporary file, whose pages the kernel can reclaim."""

import mmap
import tempfile

import numpy as np

from celltide.errors import OutputError

ALIGNMENT_BYTES = 8


class SpillFile:
    """Copies of the contiguous `arrays`, in the attribute `arrays`. Errors name `contents`."""

    def __init__(self, arrays: list[np.ndarray], contents: str) -> None:
        offsets = []
        try:
            with tempfile.TemporaryFile() as file:
                for array in arrays:
                    offsets.append(file.tell())
                    padding = bytes(ALIGNMENT_BYTES - array.nbytes % ALIGNMENT_BYTES)
                    file.writelines([array.reshape(-1).view(np.uint8).data, padding])
                file.flush()
                self._mapping = mmap.mmap(file.fileno(), 0, trackfd=False)
        except OSError as error:
            raise OutputError(
                f"Cannot cache {contents}: {error.strerror}."
                " Set TMPDIR to a writable directory with more free space."
            ) from None
        self.arrays = [
            np.ndarray(array.shape, array.dtype, self._mapping, offset)
            for array, offset in zip(arrays, offsets, strict=True)
        ]

    def release_pages(self) -> None:
        """Leave the pages that were read to the kernel's file cache. `arrays` stay valid."""
        self._mapping.madvise(mmap.MADV_DONTNEED)
