import pytest

from celltide.client import Client
from celltide.errors import UnknownSubscriber
from tests.support.engine_harness import create_namespace, ingest_records, make_record


def test_eight_digits_that_begin_a_pseudonym_are_an_unknown_number(tmp_path):
    namespace = create_namespace(tmp_path / "store.db")
    ingest_records(namespace, [make_record(0)])
    client = Client(namespace.settings)
    pseudonym = client.subscriber("a")["subscriber"]
    assert client.subscribers([pseudonym, pseudonym[:8]])["known"].to_list() == [True, False]
    with pytest.raises(UnknownSubscriber):
        client.subscriber(pseudonym[:8])
