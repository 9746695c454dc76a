"""The stored layout of rows and legs, which is positional and independent of field names."""

import struct

import numpy as np
import pytest

from celltide.store.serialization import deserialize_arrays, serialize_arrays
from streams.engine.legs import Legs
from streams.engine.rows import LEG_DTYPE, ROW_DTYPE
from streams.repartition.codec import deserialize_legs, serialize_legs
from streams.storage import day_codec

ROW_VALUES = {
    "edge": 1,
    "time": 2,
    "duration": 3,
    "cell": 4,
    "contact_cell": 5,
    "dedup_key": 6,
    "part": 7,
    "day": 8,
}
ROW_VALUES |= {"flags": 9, "hour": 10, "sign": 11, "dedup_extension": 12, "bytes": 13}
LEG_VALUES = {
    "subscriber": 1,
    "contact": 2,
    "cell": 3,
    "contact_cell": 4,
    "time": 5,
    "duration": 6,
    "dedup_key": 7,
}
LEG_VALUES |= {"part": 8, "flags": 9, "dedup_extension": 10, "bytes": 11}


def test_rows_are_stored_by_position():
    stored = serialize_arrays({"rows": np.frombuffer(struct.pack("<iIiiiIHHHBbIq", *range(1, 14)), "V44")})
    rows = day_codec.deserialize_rows(stored)
    assert {name: rows[name].item() for name in ROW_DTYPE.names} == ROW_VALUES
    assert day_codec.serialize_rows(rows) == stored


@pytest.mark.parametrize("row_count", [0, 1, 5000])
def test_a_changelog_keeps_the_order_of_its_rows_and_a_day_keeps_the_rows(row_count):
    rows = np.frombuffer(np.random.default_rng(row_count).bytes(row_count * ROW_DTYPE.itemsize), ROW_DTYPE)
    arrays = deserialize_arrays(serialize_arrays(day_codec.encode_ordered_rows(rows)))
    assert day_codec.decode_ordered_rows(arrays).tolist() == rows.tolist()
    assert day_codec.decode_ordered_rows({"rows": rows.view("V44")}).tolist() == rows.tolist()
    assert sorted(day_codec.deserialize_rows(day_codec.serialize_rows(rows)).tolist()) == sorted(
        rows.tolist()
    )


def test_a_legs_message_of_format_1_decodes():
    arrays = {
        "rows": np.frombuffer(struct.pack("<4QIiIHH", *range(1, 10)) * 2, np.uint8),
        "named": np.array([1], np.uint64),
        "lengths": np.array([3], np.int32),
        "sealed": np.frombuffer(b"abc", np.uint8),
    }
    legs = deserialize_legs(serialize_arrays(arrays, compress=False))
    expected = {
        name: [value] * 2 for name, value in (LEG_VALUES | {"dedup_extension": 0, "bytes": 0}).items()
    }
    assert {name: legs.rows[name].tolist() for name in LEG_DTYPE.names} == expected
    assert legs.encrypted_numbers == {1: b"abc"}


def test_a_legs_message_holds_its_fields_by_position():
    rows = np.array([tuple(LEG_VALUES[name] for name in LEG_DTYPE.names)], LEG_DTYPE)
    message = serialize_legs(Legs(rows))
    assert struct.pack("<4QIiIHHIq", *range(1, 12)) in message
    assert deserialize_legs(message).rows.tolist() == rows.tolist()
