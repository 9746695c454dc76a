"""The vectorised splitter of delimited files, against Python's csv module."""

import csv
import io
import random

import numpy as np
import pytest

from streams.sources.formats.delimited import CsvDialect, read_rows
from streams.sources.formats.lines import LineBuffer
from streams.sources.parsing.byte_scanning import find_all_bytes


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_fields_of_every_length_equal_the_csv_module(quoting):
    rng = random.Random(quoting)
    for row_count in [1] * 60 + [300]:  # a single row ends within the last vector of its buffer
        rows = [
            ["".join(rng.choices('ab,"é', k=rng.choice([0, 1, 4, 5, 12, 13, 31, 70]))) for _ in range(4)]
            for _ in range(row_count)
        ]
        csv.writer(text := io.StringIO(), quoting=quoting).writerows(rows)
        (parsed,) = read_rows(LineBuffer(text.getvalue().encode()), CsvDialect(",", list("abcd"), 0))
        assert parsed.frame.fill_null("").rows() == list(map(tuple, rows))
        assert not parsed.errors.codes.any()


def test_find_all_bytes_at_any_density():
    rng = np.random.default_rng(0)
    for size in range(200):
        data = np.frombuffer(rng.integers(0, 1 + size % 40, size, np.uint8).tobytes(), np.uint8)
        assert find_all_bytes(data, 0).tolist() == np.flatnonzero(data == 0).tolist()
