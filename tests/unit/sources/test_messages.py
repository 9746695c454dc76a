import gzip
import json
import random

import numpy as np
import pytest

from celltide.settings import Settings
from streams.sources.messages import MessageDecoder, encode_messages

NOW_S = 1_800_000_000
CALL = {"time": "2025-05-05T10:00:00+02:00", "kind": "call", "caller": 7, "callee": "007", "duration": 5}


def make_message(**changes):
    return json.dumps(CALL | changes).encode()


def decode_messages(values, **settings):
    decoder = MessageDecoder(Settings(timezone="Europe/Rome", **settings))
    return decoder.decode(values, np.arange(len(values)) + 100, NOW_S)


def test_rejection_names_a_key_in_another_letter_case():
    messages = [make_message().replace(b'"caller"', b'"Caller"'), make_message(caller=None), make_message()]
    parsed = decode_messages(messages)
    miscased, empty = parsed.rejected["detail"]
    assert miscased == empty + '; keys are case-sensitive, and the message has "Caller" for "caller"'
    assert parsed.records.height == 1


INVALID_MESSAGES = [
    (None, "bad_json"),
    (b"[1]", "bad_json"),
    (make_message()[:-5], "bad_json"),
    (make_message() + b"\n" + make_message(), "bad_json"),
    (b'{"a":' + b"[" * 5000 + b"]" * 5000 + b"}", "bad_json"),
    (b'{"caller":"\xff"}', "bad_encoding"),
    (gzip.compress(make_message(), mtime=0), "bad_encoding"),
    (b"x^ starts like zlib", "bad_json"),
    (make_message(note="x" * 70_000), "too_long"),
    (make_message(caller={"number": 7}), "bad_id"),
    (make_message(caller=True), "bad_id"),
    (make_message(part=1.5), "bad_part"),
    (make_message(time="01/02/2025 10:00"), "ambiguous_date"),
    (make_message(time=NOW_S + 901), "future_time"),
]


@pytest.mark.parametrize(("value", "reason"), INVALID_MESSAGES, ids=range(len(INVALID_MESSAGES)))
def test_invalid_message_is_rejected_without_affecting_others(value, reason):
    parsed = decode_messages([make_message(), value, json.dumps(CALL, indent=2).encode() + b"\n"])
    assert parsed.records.select("position", "caller", "callee").rows() == [
        (100, "7", "007"),
        (102, "7", "007"),
    ]
    assert parsed.rejected.select("position", "reason", "text").rows() == [(101, reason, value or b"")]


def test_batching_does_not_change_the_result():
    valid_messages = [
        make_message(),
        make_message(time=1746432000123),
        make_message(time="5 May 2025 10:00", caller=" 7 "),
    ]
    values = [
        *valid_messages * 5,
        b'{"area":1,"time":1746432000,"internet":2}',
        *(value for value, _ in INVALID_MESSAGES),
    ]
    random.Random(0).shuffle(values)
    batched = decode_messages(values)
    decoder = MessageDecoder(Settings(timezone="Europe/Rome"))
    singles = [decoder.decode([value], np.array([100 + index]), NOW_S) for index, value in enumerate(values)]
    assert (batched.records.height, batched.totals.height) == (15, 1)
    for part in ("records", "totals", "rejected"):
        assert [row for single in singles for row in getattr(single, part).rows()] == getattr(
            batched, part
        ).rows()


def test_encode_decode_round_trip():
    parsed = decode_messages(
        [
            make_message(id="a", part=2, direction="out", cell="C\u2028é"),
            make_message(caller="anonymous", direction="in", duration=0),
            make_message(kind="data", callee=None),
            b'{"area":1,"time":1746432000,"internet":2.5}',
        ]
    )
    round_tripped = decode_messages(encode_messages(parsed))
    assert (
        parsed.rejected.is_empty()
        and round_tripped.records.equals(parsed.records)
        and round_tripped.totals.equals(parsed.totals)
    )


def test_mapping_selects_nested_fields():
    definition = {
        "columns": {"time": ["at.day", "at.clock"], "kind": "type", "direction": "type", "duration": "ms"}
        | {"owner": "served.id.msisdn", "counterpart": "other"},
        "values": {"kind": {"MOC": "call", "MTC": "call"}, "direction": {"MOC": "out", "MTC": "in"}},
        "duration_unit": "milliseconds",
    }
    record = {"at": {"day": "2025-05-05", "clock": "10:00:00"}, "type": "mtc", "other": 2, "ms": 4600}
    values = [json.dumps(record | {"served": served}).encode() for served in ({"id": {"msisdn": 1}}, "flat")]
    parsed = decode_messages(values, format="mine", formats={"mine": definition})
    assert parsed.records.rows() == [(100, 1746432000, 0, 2, "2", "1", 5, None, None, None, 0, 0)]
    assert parsed.rejected["reason"].to_list() == ["missing_party"]
