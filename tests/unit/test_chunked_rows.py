import numpy as np
import pytest

from celltide.layout import chunked_rows
from celltide.layout.curves import ACTUAL_FIELDS
from celltide.store import Transaction
from tests.support.engine_harness import create_namespace


@pytest.mark.parametrize("area_count", [1, 512, 1300])
def test_any_columns_are_read_back_from_plain_and_compressed_slots(tmp_path, area_count):
    namespace, rng = create_namespace(tmp_path / "store.db"), np.random.default_rng(area_count)
    rows, transaction = np.empty((2, area_count), ACTUAL_FIELDS), Transaction()
    rows["value"], rows["subscribers"] = rng.exponential(size=rows.shape), rng.poisson(3, rows.shape)
    for slot in (0, 1):
        transaction.set_fields("rows", chunked_rows.encode_rows([slot], rows[[slot]], compress=bool(slot)))
    namespace.store.commit(transaction)
    for size in (0, 1, 2, 700, 20 * area_count):
        indices = np.unique(rng.integers(area_count, size=size))
        actual = chunked_rows.read_columns(namespace, "rows", [0, 1], indices, ACTUAL_FIELDS)
        np.testing.assert_array_equal(actual, rows[:, indices])
