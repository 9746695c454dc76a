import time

import numpy as np

from celltide.namespace import Namespace
from celltide.settings import Settings
from streams.admin.produce import encode_files
from streams.kafka.batch_client import FetchResult
from streams.kafka.record_batches import MessageBuffer
from streams.sources.origin_header import OriginAwareDecoder


def test_rows_that_produce_rejects_keep_their_reasons(tmp_path):
    rows_by_reason = {"bad_time": "never,sms,1,2", "bad_kind": "2025-05-05T10:00:00,fax,1,2"}
    lines = ["time,kind,caller,callee", *["2025-05-05T10:00:00,sms,1,2"] * 5, *rows_by_reason.values(), ""]
    (path := tmp_path / "cdr.csv").write_text("\n".join(lines))
    settings = Settings(store=str(tmp_path / "store.db"), timezone="Europe/Rome", key="ab" * 32)
    batches = [*encode_files(settings, [path]), (MessageBuffer.from_payloads([b"broken"]), 0)]
    messages = MessageBuffer.concat([values for values, _ in batches])
    origins = np.concatenate([np.full(len(values), origin) for values, origin in batches])
    decoder = OriginAwareDecoder(Namespace.open(settings, create=True), "native")
    parsed = decoder.decode(FetchResult(messages, np.arange(len(messages)), origins, {}, {}, {}), time.time())
    assert parsed.records.height == 5
    assert dict(parsed.rejected.select("reason", "text").rows()) == {
        reason: row.encode() for reason, row in (rows_by_reason | {"bad_json": "broken"}).items()
    }
