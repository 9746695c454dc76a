import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from celltide import Client
from celltide.errors import CelltideError
from celltide.layout import friends, opt_outs
from celltide.layout.migration import PENDING_FIELD, migrate_namespace
from celltide.store import Transaction
from models.closeness.paper import PUBLISHED_WEIGHTS
from streams.jobs.closeness import exports, report
from streams.jobs.closeness.command import run_evaluate_friends
from streams.jobs.closeness.evaluation import evaluate_later_contact, evaluate_ratings
from streams.jobs.export_tables import ExportOptions
from streams.outputs.export_writer import format_subscriber_ids
from streams.storage import reference_tables
from streams.views.edge_details import EdgeDetailView
from streams.views.graph import GraphView
from tests.support import copenhagen
from tests.support.engine_harness import StreamHarness, create_namespace, make_record
from tests.support.shard_jobs import run_shard_jobs

HOUR, DAY = 3600, 86400


class ClosenessHarness:
    """A stream harness and the routines and closeness jobs, refreshed on demand."""

    def __init__(self, tmp_path, **settings):
        self.namespace = create_namespace(tmp_path / "store.db", timezone="UTC", **settings)
        self.stream = StreamHarness(self.namespace)

    @property
    def graph_view(self):
        return GraphView(self.namespace, EdgeDetailView)

    def refresh_jobs(self, records=()):
        if records:
            self.stream.apply_records(records).commit()
        return run_shard_jobs(self.namespace, "routines", "contacts", "closeness")

    def export(self, top=5):
        return format_subscriber_ids(
            self.namespace, exports.export_friends(self.namespace, ExportOptions(top=top)), "test"
        )

    def get_contacts(self, subscriber, top=5):
        return self.export(top).filter(subscriber=subscriber)["contact"].to_list()


def make_ego_network_records(subscriber, contacts):
    """The nth contact is called on n + 1 days."""
    return [
        make_record(day * DAY + 600 * n, subscriber, contact)
        for n, contact in enumerate(contacts)
        for day in range(len(contacts) - n - 1, len(contacts))
    ]


def test_suggestions_are_ranked_and_add_up_from_their_parts(tmp_path):
    harness = ClosenessHarness(tmp_path)
    harness.refresh_jobs(make_ego_network_records("me", "abcdefg"))
    assert harness.get_contacts("me") == list("gfedc")
    assert harness.get_contacts("me", top=2) == list("gf")
    assert harness.get_contacts("me", top=50) == list("gfedcba")
    assert_frame_equal(harness.export(50).filter(pl.col("rank") <= 5), harness.export())
    best = friends.read_suggestions(harness.namespace, harness.namespace.secret.compute_pseudonym("me"))[0]
    assert best["score"] == pytest.approx(sum(best["parts"].values()), abs=1e-3)
    assert best["parts"]["active_days"] == pytest.approx(0.65 * np.log(7), abs=1e-3)


def test_on_net_suggestions_include_contacts_beyond_the_closest_five(tmp_path):
    harness = ClosenessHarness(tmp_path)
    table = pl.DataFrame({"subscriber": ["me", "a", "b", "f"], "opted_out": False})
    reference_tables.write_table(harness.namespace, "customers", table)
    harness.refresh_jobs(make_ego_network_records("me", "abcdefg"))
    client = Client(harness.namespace.settings)
    for on_net, expected in ((False, "gfedc"), (True, "fba")):
        expected_rows = [(rank, name, name in "fba") for rank, name in enumerate(expected, 1)]
        answer = client.friends("me", reveal=True, on_net=on_net)["friends"]
        assert [(row["rank"], row["contact"], row["on_net"]) for row in answer] == expected_rows
        for top in (5, 6):
            frame = exports.export_friends(harness.namespace, ExportOptions(top=top, on_net=on_net))
            rows = format_subscriber_ids(harness.namespace, frame, "test").filter(subscriber="me")
            assert rows.select("rank", "contact", "on_net").rows()[:5] == expected_rows


def test_contact_whom_the_subscriber_calls_outranks_one_who_calls_as_often(tmp_path):
    harness = ClosenessHarness(tmp_path)
    pairs = [("me", "callee"), ("caller", "me")]
    harness.refresh_jobs([make_record(day * DAY, *pair) for day in range(3) for pair in pairs])
    rows = harness.export().filter(subscriber="me")
    assert rows.select("contact", "effort").rows() == [("callee", 0.4), ("caller", 0)]


def test_only_changed_edges_are_rescored(tmp_path):
    harness = ClosenessHarness(tmp_path)

    # A single record would be a timestamp outlier, which does not advance stream time.
    def make_filler_records(day):
        return [make_record(day * DAY + 60 * n, "you", None, "data") for n in range(60)]

    assert (
        harness.refresh_jobs(
            make_ego_network_records("me", "abcdefg")
            + make_ego_network_records("you", "hij")
            + make_filler_records(6)
        )["rescored"]
        == 12
    )
    assert harness.refresh_jobs([make_record(6 * DAY + HOUR, "you", None, "data", cell="x")]) is None
    directed_pairs = [("me", "a"), ("a", "me")] * 20
    summary = harness.refresh_jobs(
        [make_record(6 * DAY + HOUR + 99 * n, *pair, "sms") for n, pair in enumerate(directed_pairs)]
    )
    assert summary["rescored"] == 2
    assert "a" in harness.get_contacts("me")
    assert harness.refresh_jobs(make_filler_records(7))["rescored"] == 12


def test_saved_active_days_score_as_the_history_does_after_late_records(tmp_path):
    harness, rng = ClosenessHarness(tmp_path), np.random.default_rng(0)
    harness.refresh_jobs(
        [make_record(day * DAY + n, "me", "a", "sms") for day in range(9) for n in range(30)]
    )
    for _ in range(4):
        days, contacts = rng.integers(9, size=3).tolist(), rng.choice(list("bcd"), 3).tolist()
        harness.refresh_jobs([make_record(day * DAY, "me", c) for day, c in zip(days, contacts, strict=True)])
        # More than five suggestions are computed from the history.
        assert_frame_equal(*(harness.export(top).filter(subscriber="me") for top in (5, 6)))


def test_detected_service_number_is_removed_from_all_suggestions(tmp_path):
    harness = ClosenessHarness(tmp_path)
    harness.refresh_jobs(
        [make_record(0, "centre", "me"), make_record(0, "centre", "you"), make_record(500, "me", "a")]
    )
    assert "centre" in harness.get_contacts("me")
    harness.refresh_jobs([make_record(1000 + n, "centre", f"customer {n}") for n in range(40)])
    assert "centre" not in harness.export(100)["contact"]
    assert harness.get_contacts("me") == ["a"]
    assert (
        friends.read_suggestions(harness.namespace, harness.namespace.secret.compute_pseudonym("you")) is None
    )


def test_missed_calls_alone_rank_last(tmp_path):
    harness = ClosenessHarness(tmp_path)
    harness.refresh_jobs(
        [make_record(0, "me", "a", "sms"), *(make_record(n * DAY, "b", "me", "missed") for n in range(4))]
    )
    assert harness.get_contacts("me") == ["a", "b"]
    assert harness.export()["score"].is_finite().all()


def test_only_clients_who_did_not_opt_out_get_lists(tmp_path):
    harness = ClosenessHarness(tmp_path)
    harness.refresh_jobs(make_ego_network_records("me", "ab"))
    reference_tables.write_table(
        harness.namespace, "customers", pl.DataFrame({"subscriber": ["me", "a"], "opted_out": [False, True]})
    )
    harness.refresh_jobs()
    assert set(harness.export()["subscriber"]) == set(harness.export(9)["subscriber"]) == {"me"}


def load_customers(namespace, subscribers, opted_out):
    table = pl.DataFrame({"subscriber": subscribers})
    reference_tables.write_table(
        namespace, "customers", table.with_columns(opted_out=pl.col("subscriber").is_in(opted_out))
    )


@pytest.mark.parametrize("model", ["default", "paper"])
def test_opted_out_customer_is_never_suggested(tmp_path, model):
    harness = ClosenessHarness(tmp_path, closeness=model)
    load_customers(harness.namespace, ["me", "g"], opted_out=["g"])
    harness.refresh_jobs(make_ego_network_records("me", "abcdefg"))
    assert harness.get_contacts("me") == list("fedcb")
    assert harness.get_contacts("me", top=50) == list("fedcba")
    load_customers(harness.namespace, ["me", "g"], opted_out=[])
    harness.refresh_jobs()
    assert harness.get_contacts("me") == list("gfedc")


def test_opt_out_applies_before_the_models_are_refreshed(tmp_path):
    harness = ClosenessHarness(tmp_path)
    harness.refresh_jobs(make_ego_network_records("me", "abc"))
    client = Client(harness.namespace.settings)
    assert [friend["contact"] for friend in client.friends("me", reveal=True)["friends"]] == list("cba")
    assert harness.get_contacts("c") == ["me"]
    load_customers(harness.namespace, ["me", *"abc"], opted_out=["c"])
    ranked = [(friend["rank"], friend["contact"]) for friend in client.friends("me", reveal=True)["friends"]]
    assert ranked == [(1, "b"), (2, "a")]
    assert (
        friends.read_suggestions(harness.namespace, harness.namespace.secret.compute_pseudonym("c")) is None
    )
    for top in (5, 50):
        rows = harness.export(top).select("subscriber", "rank", "contact").rows()
        assert sorted(rows) == [("a", 1, "me"), ("b", 1, "me"), ("me", 1, "b"), ("me", 2, "a")]


def test_opted_out_contacts_are_omitted_during_and_after_the_migration(tmp_path):
    harness = ClosenessHarness(tmp_path)
    harness.refresh_jobs(make_ego_network_records("me", "abc"))
    load_customers(harness.namespace, ["me", "c"], opted_out=["c"])
    transaction = Transaction()
    transaction.delete_key(harness.namespace.build_key(opt_outs.KEY))
    transaction.set_fields(harness.namespace.build_key("meta"), {PENDING_FIELD: 1})
    harness.namespace.store.commit(transaction)
    assert harness.get_contacts("me") == list("ba")
    migrate_namespace(harness.namespace)
    assert harness.get_contacts("me") == list("ba")


def test_expired_edges_are_not_suggested(tmp_path):
    harness = ClosenessHarness(tmp_path, window_days=3)
    harness.refresh_jobs([make_record(0, "me", "old")])
    for day in range(1, 6):
        harness.refresh_jobs([make_record(day * DAY, "me", "new")])
    harness.stream.commit()
    harness.refresh_jobs()
    assert set(harness.export()["contact"]) == {"me", "new"}


def test_paper_score_is_updated_when_the_home_changes(tmp_path):
    harness = ClosenessHarness(tmp_path, closeness="paper")
    call = make_record(3 * DAY + 22 * HOUR, "me", "a", duration=120, cell="flat")

    def compute_expected_score(location_weight):
        return pytest.approx(0.56 * (0.14 * 2 + PUBLISHED_WEIGHTS.beta[7] + location_weight), abs=1e-4)

    harness.refresh_jobs([call])
    assert harness.export().filter(subscriber="me")["score"].item() == compute_expected_score(0.5)
    nights = [make_record(day * DAY + 23 * HOUR, "me", None, "data", cell="flat") for day in range(3)]
    assert harness.refresh_jobs(nights)["rescored"] == 1
    assert harness.export().filter(subscriber="me")["score"].item() == compute_expected_score(0.44)


@pytest.mark.parametrize("model", ["default", "paper"])
def test_ratings_refit_the_weights_and_are_evaluated_out_of_fold(tmp_path, model):
    harness = ClosenessHarness(tmp_path, closeness=model)
    raters = {f"r{n}": [f"r{n}-{k}" for k in range(6)] for n in range(20)}
    assert (
        harness.refresh_jobs([row for rater in raters.items() for row in make_ego_network_records(*rater)])[
            "ratings"
        ]
        == 0
    )
    before = harness.export()
    rows = [
        (rater, contact, 5.0 + k) for rater, contacts in raters.items() for k, contact in enumerate(contacts)
    ]
    reference_tables.write_table(
        harness.namespace, "ratings", pl.DataFrame(rows, ["subscriber", "contact", "score"], orient="row")
    )
    assert harness.refresh_jobs()["ratings"] == 120
    assert not np.allclose(before["score"], harness.export()["score"])
    assert_frame_equal(harness.export(9).filter(pl.col("rank") <= 5), harness.export())
    result = {
        row["model"]: row for row in evaluate_ratings(harness.namespace, harness.graph_view).model_scores
    }
    assert {name: result[model][name] for name in ("auc", "matched", "tries")} == {
        "auc": 1,
        "matched": 40,
        "tries": 40,
    }
    section = report.build_section(harness.namespace, harness.graph_view)
    assert len(section.figures + section.technical_figures) == 4


def test_later_contact_evaluation_requires_two_days(tmp_path):
    harness = ClosenessHarness(tmp_path)
    assert report.build_section(harness.namespace, harness.graph_view).missing_inputs
    harness.refresh_jobs([make_record(0)])
    with pytest.raises(CelltideError, match="two days"):
        evaluate_later_contact(harness.namespace, harness.graph_view)


def test_later_contact_in_copenhagen(data_dir, tmp_path, capsys):
    run_evaluate_friends(copenhagen.ingest_study(data_dir, tmp_path).settings, as_json=True)
    result = json.loads(capsys.readouterr().out)
    auc = {row["model"]: round(row["auc"], 3) for row in result["models"]}
    assert result["subscribers"] == 196
    assert auc.pop("default") >= 0.825
    assert auc.pop("paper") < 0.7
    assert auc == {"talk time": 0.598, "call count": 0.651, "calls and texts": 0.770, "active days": 0.776}
