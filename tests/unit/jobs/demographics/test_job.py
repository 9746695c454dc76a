"""From files and reference tables to published rows, on the embedded store."""

import json
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from celltide.errors import CelltideError
from celltide.layout import demographics as layout
from celltide.layout import model_state
from celltide.namespace import Namespace
from celltide.settings import load_settings
from celltide.store import Transaction
from models.demographics import predictor
from models.demographics.population import PredictionBasis
from streams.admin.load import load_table
from streams.jobs.demographics import report
from streams.jobs.demographics.command import run_evaluate_demographics
from streams.jobs.demographics.exports import export_demographics
from streams.jobs.demographics.job import DemographicsJob
from streams.jobs.demographics.labels import read_labels
from streams.jobs.export_tables import ExportOptions
from streams.runtime.ingest.pipeline import ingest_files
from streams.simulator import tables
from streams.simulator.city import START, City
from streams.simulator.files import write_records
from streams.views.graph import GraphView
from streams.views.window import WindowView
from tests.support import demographics_oracle


class DemographicsHarness:
    """A store, and a new demographics job for each refresh."""

    def __init__(self, directory, **settings):
        self.directory, self.file_count = directory, 0
        self.settings = load_settings(
            store=str(directory / "store.db"), timezone="Europe/Rome", shards=2, **settings
        )
        self.namespace = Namespace.open(self.settings, create=True)

    def write_file(self, lines):
        self.file_count += 1
        path = self.directory / f"{self.file_count}.csv"
        path.write_text(lines if isinstance(lines, str) else "\n".join(lines) + "\n")
        return path

    def ingest_calls(self, pairs, day="2025-05-06"):
        rows = [f"{day}T10:{n % 60:02}:00,call,{a},{b},60" for n, (a, b) in enumerate(pairs)]
        ingest_files(self.namespace, [self.write_file(["time,kind,caller,callee,duration", *rows])])

    def load(self, name, *lines):
        load_table(self.namespace, name, [self.write_file(lines)])

    def refresh(self, cold=False, force=False):
        job, transaction = DemographicsJob(self.namespace, WindowView(self.namespace), cold), Transaction()
        job.force_refresh(may_defer=not force)
        summary = job.refresh(transaction)
        self.namespace.store.commit(transaction)
        return summary

    def read_prediction(self, phone_number):
        return layout.read_prediction(self.namespace, self.namespace.secret.compute_pseudonym(phone_number))

    def export(self, q=None):
        return export_demographics(self.namespace, ExportOptions(q=q))


@pytest.fixture(scope="module")
def city(tmp_path_factory):
    directory = tmp_path_factory.mktemp("city")
    harness, city = DemographicsHarness(directory), City(1500, seed=3)
    write_records(city.batches(START, START + timedelta(days=7), False), directory / "cdr.csv")
    ingest_files(harness.namespace, [directory / "cdr.csv"])
    truth = tables.build_true_subscribers(city)
    harness.load("customers", truth.select("subscriber").write_csv())
    harness.load("labels", truth.head(700).select("subscriber", "age", "gender").write_csv())
    harness.refresh()
    return harness, truth


def test_layout_and_models_share_method_and_basis_names():
    assert layout.METHODS == predictor.METHODS
    assert [(name or "none").upper() for name in layout.BASES] == [basis.name for basis in PredictionBasis]


def test_a_chain_gets_the_papers_probabilities_and_measures(tmp_path):
    harness = DemographicsHarness(tmp_path, demographics_method="rdif")
    harness.ingest_calls(["ab", "cb"])
    harness.load("labels", "subscriber,age", "a,30")
    assert "gender" in harness.refresh()["note"]
    prediction = harness.read_prediction("c")
    assert prediction["age_probabilities"]["25-34"] == pytest.approx(1 / 4 + 3 / 4 / 12, abs=1e-3)
    assert (prediction["age_group"], prediction["age_basis"], prediction["age_distance"]) == (
        "25-34",
        "graph",
        2,
    )
    assert (prediction["gender"], prediction["gender_probabilities"], prediction["method"]) == (
        None,
        None,
        "rdif",
    )
    assert (harness.read_prediction("b")["age_seeds"], harness.read_prediction("b")["degree"]) == (1, 2)
    assert harness.read_prediction("a")["age_basis"] == "label"


def test_missing_labels_are_reported_and_predictions_are_deleted(tmp_path, capsys):
    harness = DemographicsHarness(tmp_path)
    harness.ingest_calls(["ab"])
    assert "No labels" in harness.refresh()["note"]
    assert harness.export().is_empty()
    assert "labels" in capsys.readouterr().err
    with pytest.raises(CelltideError, match="0 for age and 0 for gender"):
        run_evaluate_demographics(harness.settings)
    assert len(report.build_section(harness.namespace, GraphView(harness.namespace)).missing_inputs) == 2

    harness.load("labels", "subscriber,gender", "a,female")
    harness.refresh()
    assert harness.read_prediction("b")["gender"] == "female"
    harness.load("labels", "subscriber,gender", "stranger,female")
    assert harness.refresh()["subscribers"] == 0
    assert harness.export().is_empty()


def test_only_clients_who_have_not_opted_out_are_published(tmp_path):
    harness = DemographicsHarness(tmp_path)
    harness.ingest_calls(["ab", "ac", "ad"])
    harness.load("labels", "subscriber,gender", "a,male")
    assert harness.refresh()["subscribers"] == 4
    harness.load("customers", "subscriber,opted_out", "b,false", "c,true")
    assert harness.export().height == 3  # the opt-out applies before the refresh
    assert harness.refresh()["subscribers"] == 1
    assert [phone_number for phone_number in "abcd" if harness.read_prediction(phone_number)] == ["b"]
    harness.load("customers", "subscriber", "d")
    harness.refresh()
    assert [phone_number for phone_number in "abcd" if harness.read_prediction(phone_number)] == ["d"]


def test_hub_status_follows_the_window_and_new_nodes_get_their_labels(tmp_path):
    harness = DemographicsHarness(tmp_path, max_degree=2, window_days=3, demographics_method="rdif")
    harness.load("labels", "subscriber,age", "a,20", "z,60")
    harness.ingest_calls(["ha", "hb"])
    harness.refresh()
    assert harness.read_prediction("b")["age_distance"] == 2
    harness.ingest_calls(["hz"], "2025-05-08")
    harness.refresh()
    assert [harness.read_prediction(phone_number)["age_basis"] for phone_number in "hbz"] == [
        "features",
        "features",
        "label",
    ]
    harness.ingest_calls(["zy"], "2025-05-10")
    harness.refresh()
    assert (harness.read_prediction("h")["age_group"], harness.read_prediction("h")["age_basis"]) == (
        "50+",
        "graph",
    )
    assert harness.read_prediction("a") is harness.read_prediction("b") is None


def test_weighted_edges_favour_the_contact_with_more_events(tmp_path):
    harness = DemographicsHarness(tmp_path, weighted_ties=True, demographics_method="rdif")
    harness.ingest_calls(["xa", "xb", "xb", "bx"])
    harness.load("labels", "subscriber,gender", "a,female", "b,male")
    harness.refresh()
    assert harness.read_prediction("x")["gender_probabilities"]["male"] == pytest.approx(7 / 12, abs=1e-3)


def test_age_increments_on_the_birth_date(tmp_path):
    harness = DemographicsHarness(tmp_path)
    harness.load("labels", "subscriber,birth_date", "a,2000-05-07")
    assert [read_labels(harness.namespace, date(2025, 5, day)).age_years[0] for day in (6, 7)] == [24, 25]


@pytest.mark.parametrize("method", ["learned", "rdif"])
def test_a_small_change_rewrites_few_rows_and_a_forced_refresh_equals_a_cold_one(tmp_path, method):
    harness = DemographicsHarness(tmp_path, demographics_method=method)
    pairs = zip(*demographics_oracle.sample_edges(np.random.default_rng(0), 600, 1500, 2), strict=True)
    harness.ingest_calls([(f"n{a}", f"n{b}") for a, b in pairs])
    harness.load(
        "labels", "subscriber,gender", *(f"n{n},{('female', 'male')[n % 2]}" for n in range(0, 600, 3))
    )
    subscriber_count = harness.refresh()["subscribers"]
    assert harness.refresh() is harness.refresh(force=True) is None

    harness.ingest_calls([("new", "n300"), ("n301", "n500")])
    summary = harness.refresh()
    assert summary["subscribers"] == subscriber_count + 1
    assert 4 <= summary["written"] < 40
    assert harness.refresh() is None
    updated = harness.export()
    assert harness.refresh(force=True)["written"] == subscriber_count + 1
    forced = harness.export()
    assert harness.refresh(cold=True)["written"] == subscriber_count + 1
    assert forced.equals(harness.export())
    exact_columns = ["subscriber", "degree", "gender_basis", "gender_seeds", "gender_distance"]
    assert updated[exact_columns].equals(forced[exact_columns])
    assert (updated["p_female"] - forced["p_female"]).abs().max() < 0.05


def test_weights_are_refitted_after_a_quarter_of_the_rows_or_new_labels_or_an_erasure(tmp_path):
    harness = DemographicsHarness(tmp_path)
    harness.ingest_calls([(f"a{n}", f"b{n}") for n in range(10)])
    harness.load("labels", "subscriber,gender,age", "a0,female,", "a1,male,", "late,,30")
    assert harness.refresh()["written"] == 20

    def count_rows_written_after_call(pair, day):
        harness.ingest_calls([pair], f"2025-05-{day:02}")
        return harness.refresh()["written"]

    assert [count_rows_written_after_call(("a5", "b5"), day) for day in (7, 8, 9, 10)] == [2, 2, 20, 2]
    assert count_rows_written_after_call(("late", "late"), 10) == 21  # the first label for age
    harness.load("labels", "subscriber,gender", "a0,female", "a2,male")
    assert harness.refresh()["written"] == 21
    model_state.delete_all_state(harness.namespace)
    assert harness.refresh()["written"] == 21

    harness.load("customers", "subscriber", "late", *(f"{side}{n}" for side in "ab" for n in range(9)))
    summary = harness.refresh()
    assert (summary["subscribers"], summary["written"]) == (19, 0)
    assert harness.read_prediction("a9") is None


def test_export_beats_the_majority_on_simulated_subscribers_without_a_label(city):
    harness, truth = city
    held_out = truth.tail(800).with_columns(
        subscriber=harness.namespace.secret.compute_pseudonyms(truth["subscriber"].tail(800))
    )
    joined = harness.export().join(held_out, on="subscriber")
    group = np.take(layout.CLASSES["age"], np.digitize(joined["age"], [25, 35, 50]))
    assert joined.height > 790
    assert (joined["age_group"].to_numpy() == group).mean() > 0.6 > np.unique_counts(group).counts.max() / 800
    np.testing.assert_allclose(joined.select("^p_.*$").sum_horizontal(), 2, atol=1e-5)


def test_pps_follows_the_labels_pyramid_or_the_users(city):
    harness, truth = city
    predicted = harness.export(q=0.5).filter(pl.col("gender_basis") != "label")
    assert predicted["gender"].count() == round(predicted.height / 2)
    assert (predicted["gender"] == "male").mean() == pytest.approx(
        (truth["gender"][:700] == "male").mean(), abs=0.002
    )
    harness.load("pyramid", "age_group,gender,share", "<25,female,3", "50+,male,1", "teens,male,9")
    predicted = harness.export(q=1).filter(pl.col("age_basis") != "label")
    assert set(predicted["age_group"]) == {"<25", "50+"}
    assert (predicted["gender"] == "female").mean() == pytest.approx(0.75, abs=0.002)
    with pytest.raises(CelltideError, match="from 0 to 1"):
        harness.export(q=2)


def test_evaluate_prints_the_papers_table_on_held_out_labels(city, capsys):
    run_evaluate_demographics(city[0].settings, as_json=True)
    table = json.loads(capsys.readouterr().out)["age"][0]
    accuracy = {row[0]: dict(zip(table["header"], row, strict=True)) for row in table["rows"]}
    assert "210 held-out" in table["title"]
    assert list(accuracy) == ["majority", *layout.METHODS]
    assert accuracy["learned"]["q=1/4"] > accuracy["learned"]["q=1"] > accuracy["majority"]["q=1"] + 0.2
    run_evaluate_demographics(city[0].settings)
    printed = capsys.readouterr().out
    assert (
        table["title"] in printed and f"{accuracy['learned']['q=1']:.3f}" in printed and "nan" not in printed
    )


def test_report_contains_every_figure(city):
    section = report.build_section(city[0].namespace, GraphView(city[0].namespace))
    figures = section.figures + section.technical_figures
    titles = " ".join(figure.title for figure in figures)
    for keyword in (
        "known age and gender",
        "principal components",
        "women and men call",
        "Who calls",
        "Tukey",
        "Links by age",
        "expected by chance",
        "by their weight",
        "by round",
    ):
        assert keyword in titles
    assert not section.missing_inputs
    assert not any(" nan" in figure.caption for figure in figures)


def test_report_suppresses_small_groups(tmp_path):
    harness = DemographicsHarness(tmp_path)
    harness.ingest_calls(["ab", "bc", "cd"])
    harness.load("labels", "subscriber,age,gender", "a,20,female", "b,60,male", "c,40,male")
    assert not report.build_section(harness.namespace, GraphView(harness.namespace)).figures
