"""The format-1 stores that ac95406 wrote open whole and can be written to."""

import json

import pytest

from celltide import Client
from celltide.errors import NoDataYet, UnknownSubscriber
from celltide.layout import friends, opt_outs
from celltide.layout.migration import has_verbatim_identifiers
from celltide.namespace import Namespace
from celltide.settings import load_settings
from tests.compatibility import interfaces, stores
from tests.compatibility.interfaces import TOTALS_NAMESPACE, read_counts, read_export, run_cli

EXPECTED = stores.read_json("expected.json.xz")
ROLES = EXPECTED["roles"]
BACKENDS = ("sqlite", "redis")


def parse_cell(text):
    """Round numbers, since a sum of floats depends on its order."""
    try:
        return repr(round(float(text), 8)) if "." in text or text.isdecimal() else text
    except ValueError:
        return text


def select_rows(table, columns):
    """Return the sorted rows of the export `table`, with only `columns`, so that added columns pass."""
    indexes = [table["columns"].index(name) for name in columns]
    return sorted([parse_cell(row[index]) for index in indexes] for row in table["rows"])


def assert_same_table(actual, expected, name):
    assert select_rows(actual, expected["columns"]) == select_rows(expected, expected["columns"]), name


def select_fields(actual, expected):
    """Return the JSON value `actual` without the fields that `expected` lacks."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {name: select_fields(actual[name], expected[name]) for name in expected if name in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_fields, actual, expected, strict=True))
    return actual


def remove_messages(value):
    """Return the JSON `value` without `stale_reason`, whose wording and age may change."""
    if isinstance(value, dict):
        return {name: remove_messages(child) for name, child in value.items() if name != "stale_reason"}
    return list(map(remove_messages, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("backend", BACKENDS)
def test_store_gives_the_exports_and_answers_of_the_release(restore_store, backend):
    restore_store(backend)
    expected = remove_messages(EXPECTED[backend])
    actual = json.loads(json.dumps(interfaces.read_store(ROLES["subscriber"], ROLES["area"])))

    for name, table in expected["exports"].items():
        if name == "audit":  # opening a store may append entries
            actual_rows = select_rows(actual["exports"][name], table["columns"])
            assert [row for row in actual_rows if row in table["rows"]] == sorted(table["rows"])
        elif name != "friends":  # which the current model scores anew; `answers` has the stored ones
            assert_same_table(actual["exports"][name], table, name)
    assert select_fields(actual["dead_letters"], expected["dead_letters"]) == expected["dead_letters"]
    for name, answer in expected["answers"].items():
        assert select_fields(actual["answers"][name], answer) == answer, name
    with Client() as client, pytest.raises(UnknownSubscriber):
        client.subscriber(ROLES["erased"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_reingested_files_count_once(restore_store, backend, tmp_path):
    """`cdr.csv` has ids, multi-part calls, identical texts without an id, and the erased subscriber."""
    restore_store(backend)
    expected = EXPECTED[backend]
    run_cli("ingest", "cdr.csv", "--no-models")
    # The changelog's upgrade step: these totals are an hour apart, and 0.1.0 took each for one slot.
    (tmp_path / "celltide.toml").write_text("[formats.slots]\nspan_minutes = 10\n")
    run_cli("ingest", "totals.csv", "--no-models", "--namespace", TOTALS_NAMESPACE, "--format", "slots")

    for name in ("features", "edges", "activity"):
        assert_same_table(read_export(name), expected["exports"][name], name)
    totals = read_export("activity", "--namespace", TOTALS_NAMESPACE)
    assert_same_table(totals, expected["exports"]["totals activity"], "totals activity")
    before, after = expected["answers"]["status"]["records"], read_counts()["records"]
    assert after["counted"] == before["counted"]
    assert after["duplicate"] > before["duplicate"]


def test_the_map_shows_the_stored_activity_before_a_refresh(restore_store):
    restore_store("sqlite")
    with Client() as client:
        times = client.geographies()
        for name, minutes in (("origin", 0), ("now", 10)):
            values, snapshot = client.map(times[name]), client.activity(minutes)
            assert [values[key] for key in ("time", "areas", "level")] == [
                snapshot[key] for key in ("time", "areas", "level")
            ]
            assert values["value"] == pytest.approx(snapshot["activity"], abs=1e-3)
        assert client.map(times["start"])["basis"] == "measured"
        with pytest.raises(NoDataYet, match="celltide refresh"):
            client.map(times["end"])


def test_only_a_migrated_namespace_keeps_identifiers_verbatim(restore_store):
    restore_store("sqlite")
    migrated = Namespace.open(load_settings(), create=True)
    created = Namespace.open(load_settings(namespace="new", timezone="UTC"), create=True)
    reopened = Namespace.open(load_settings())
    assert [has_verbatim_identifiers(namespace) for namespace in (migrated, reopened, created)] == [
        True,
        True,
        False,
    ]


def test_readers_omit_opted_out_contacts_before_the_migration(restore_store):
    restore_store("sqlite")
    namespace = Namespace.open(load_settings())
    pseudonym = namespace.secret.compute_pseudonym(ROLES["opted_out"])
    subscribers, suggestions, _ = friends.read_all_suggestions(namespace)
    is_named = suggestions["contact"] == pseudonym
    assert is_named.any() and opt_outs.read_opt_outs(namespace).tolist() == [pseudonym]
    for index in is_named.any(axis=1).nonzero()[0]:
        contacts = [row["contact"] for row in friends.read_suggestions(namespace, int(subscribers[index]))]
        assert contacts == [
            contact for contact in suggestions["contact"][index] if contact not in (0, pseudonym)
        ]
    assert Namespace.open(load_settings()).meta["format"] == 1


@pytest.fixture
def restore_with_topic(kafka, restore_store, monkeypatch):
    """Return a function that restores a store, and its input topic with further messages to read."""
    monkeypatch.setenv("CELLTIDE_KAFKA", kafka)
    return lambda backend: restore_store(
        backend, stores.recreate_topics(kafka, EXPECTED[backend]["topic_ids"])
    )


def assert_resumed(backend):
    actual, expected = read_counts(), EXPECTED[backend]["resumed"]
    assert select_fields(actual["records"], expected["records"]) == expected["records"]
    for name in ("features", "edges"):
        assert_same_table(actual[name], expected[name], name)


def test_replay_resumes_from_the_stored_offsets(restore_with_topic):
    restore_with_topic("sqlite")
    run_cli("replay", "--topic", stores.TOPIC, "--no-models")
    assert_resumed("sqlite")


def test_worker_resumes_from_the_stored_offsets_and_serves_the_released_metrics(restore_with_topic):
    restore_with_topic("redis")
    expected_metrics, port = stores.read_json("names.json")["metrics"], stores.find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = stores.EXECUTABLE, "worker", "--topic", stores.TOPIC, "--no-models", "--metrics-port", port

    def has_read_topic():
        assert worker.poll() is None, "The worker exited."
        text = stores.fetch_text(f"{url}/metrics")
        read_count = EXPECTED["redis"]["resumed"]["records"]["read"]
        return "celltide_records{" in text and client.status()["records"]["read"] >= read_count

    with stores.run_process(*command) as worker, Client() as client:
        stores.wait_until(has_read_topic, "the worker to read the topic")
        metrics = stores.parse_metrics(stores.fetch_text(f"{url}/metrics"))
        for path in ("health", "ready"):  # any status but 2xx raises an error
            stores.fetch_text(f"{url}/{path}")
    assert worker.returncode == 0
    assert_resumed("redis")
    kept_labels = {
        name: [label for label in labels if label in expected_metrics[name]]
        for name, labels in metrics.items()
        if name in expected_metrics
    }
    assert kept_labels == expected_metrics


@pytest.mark.parametrize("backend", BACKENDS)
def test_store_keeps_every_reference_table(restore_store, backend):
    """`promote` refuses a namespace that lacks the tables of the current one, and names them."""
    restore_store(backend)
    run_cli(
        "ingest",
        "cdr.csv",
        "consumed.jsonl",
        "--no-models",
        "--namespace",
        "bare",
        "--timezone",
        "Europe/Rome",
    )
    with pytest.raises(RuntimeError) as refusal:
        run_cli("promote", "bare")
    assert [name for name in stores.REFERENCE_TABLES if name not in str(refusal.value)] == []
