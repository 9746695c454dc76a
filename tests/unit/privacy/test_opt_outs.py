"""Opt-outs across the namespaces of one store."""

import numpy as np
import polars as pl
import pytest

from celltide import Client
from celltide.errors import InvalidStateError
from celltide.layout import opt_outs
from streams.admin.namespaces import drop_namespace
from streams.admin.promote import promote_namespace
from streams.storage import reference_tables
from streams.views.customers import read_customers
from tests.support.engine_harness import create_namespace, ingest_records, make_record

SUBSCRIBERS = ["a", "b", "c"]


def load_customers(namespace, opted_out):
    table = pl.DataFrame(
        {"subscriber": SUBSCRIBERS, "opted_out": [name in opted_out for name in SUBSCRIBERS]}
    )
    reference_tables.write_table(namespace, "customers", table)


def list_opted_out(namespace):
    """Return the subscribers whom readers omit, after checking that the jobs omit the same ones."""
    pseudonyms = np.array(namespace.secret.compute_pseudonyms(SUBSCRIBERS), np.uint64)
    mask = np.isin(pseudonyms, opt_outs.read_opt_outs(namespace))
    assert opt_outs.find_opted_out(namespace, pseudonyms.tolist()) == set(pseudonyms[mask].tolist())
    assert read_customers(namespace).is_opted_out(pseudonyms).tolist() == mask.tolist()
    return np.array(SUBSCRIBERS)[mask].tolist()


@pytest.fixture
def namespaces(tmp_path):
    """The promoted namespace, in which `a` opted out, and a new one."""
    load_customers(current := create_namespace(tmp_path / "store.db", namespace="default"), ["a"])
    return current, create_namespace(tmp_path / "store.db", namespace="new", shards=1)


def test_a_new_namespace_follows_the_promoted_opt_outs_until_it_has_a_table(namespaces):
    current, new = namespaces
    ingest_records(new, [make_record(0, "a", "b")])
    assert Client(new.settings).subscribers(["a", "b"])["opted_out"].to_list() == [True, False]
    load_customers(current, ["a", "b"])
    assert list_opted_out(new) == ["a", "b"]
    load_customers(new, ["c"])
    assert (list_opted_out(current), list_opted_out(new)) == (["a", "b"], ["c"])


def test_opt_outs_survive_a_forced_promotion_and_the_drop_of_their_table(namespaces):
    _, new = namespaces
    promote_namespace(new.settings, "new", force=True)
    drop_namespace(new.settings.model_copy(update={"kafka": None}), "default", force=False)
    assert list_opted_out(new) == ["a"]


def test_promote_rejects_an_outdated_customers_table(namespaces):
    current, new = namespaces
    load_customers(new, ["a"])
    load_customers(current, ["a", "b"])
    with pytest.raises(InvalidStateError, match="'new' lacks opt-outs: 1 "):
        promote_namespace(new.settings, "new", force=False)
    load_customers(new, ["a", "b"])
    assert promote_namespace(new.settings, "new", force=False).startswith("Readers now get new")
