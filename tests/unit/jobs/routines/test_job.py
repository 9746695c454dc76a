import json
from dataclasses import asdict
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from shapely import box

from celltide.errors import CelltideError
from celltide.layout import demographics, model_state
from celltide.layout import routines as layout
from celltide.store import Transaction
from models.routines.bias import TYPICAL_CURVES
from models.routines.visits import Visits
from streams.admin.load import load_table
from streams.engine.rows import MAX_DAY_COUNT
from streams.jobs.export_tables import ExportOptions
from streams.jobs.routines import command, exports, report
from streams.jobs.routines.evaluation import evaluate_routines
from streams.jobs.routines.job import read_patterns
from streams.jobs.routines.visits import VisitLog
from streams.outputs.export_writer import format_subscriber_ids
from streams.runtime.ingest.pipeline import ingest_files
from streams.simulator import tables
from streams.simulator.city import START, City
from streams.sources.reference_tables.survey import Survey
from streams.storage import reference_tables
from streams.views.graph import GraphView
from streams.views.shard_events import ShardEvents
from tests.support import engine_harness
from tests.support.shard_jobs import run_shard_jobs

CITY = City(600, seed=2)
TRUTH = tables.build_true_subscribers(CITY)
NO_DATE = pl.lit(None, pl.Date)


def export_table(namespace, table):
    return format_subscriber_ids(
        namespace, getattr(exports, f"export_{table}")(namespace, ExportOptions()), "test"
    )


def build_namespace(directory, records, **settings):
    namespace = engine_harness.create_namespace(directory / "store.db", **settings)
    records.write_parquet(directory / "cdr.parquet")
    ingest_files(namespace, [directory / "cdr.parquet"])
    reference_tables.write_table(
        namespace, "customers", tables.build_customers(CITY).with_columns(opted_out=False)
    )
    reference_tables.write_table(namespace, "homes", TRUTH.select("subscriber", "home", "work"))
    load_survey(namespace, directory, tables.build_survey(CITY).write_csv())
    run_shard_jobs(namespace, "routines", "population")
    return namespace


def load_survey(namespace, directory, text):
    (directory / "survey.csv").write_text(text)
    return load_table(namespace, "survey", [directory / "survey.csv"])


@pytest.fixture(scope="module")
def records():
    return CITY.records(START, START + timedelta(days=12))


@pytest.fixture(scope="module")
def namespace(tmp_path_factory, records):
    return build_namespace(tmp_path_factory.mktemp("city"), records)


def test_homes_and_workplaces_match_the_simulated_truth(namespace):
    joined = export_table(namespace, "places").join(TRUTH, "subscriber", suffix="_true")
    assert len(joined) == len(TRUTH)
    assert joined["home"].eq_missing(joined["home_true"]).mean() > 0.99
    assert joined["work"].eq_missing(joined["work_true"]).mean() > 0.95


def test_read_routine_matches_the_exported_row(namespace):
    row = export_table(namespace, "routines").drop_nulls("work").row(0, named=True)
    answer = layout.read_routine(namespace, namespace.secret.compute_pseudonym(row["subscriber"]))
    assert (answer["home"], answer["work"], answer["group"]) == (row["home"], row["work"], row["routine"])
    place = export_table(namespace, "places").filter(subscriber=row["subscriber"])
    assert answer["work_confidence"] == place["work_confidence"].item() > 0.5
    assert answer["mix"][2] == row["topic_3"]
    assert answer["presence"]["working_day"]["work"][11] == row["working_day_work_11"] > 0.5
    assert answer["presence"]["weekend"]["home"][3] == row["weekend_home_03"] > 0.5


def test_results_are_independent_of_key_shards_and_record_order(namespace, records, tmp_path):
    other = build_namespace(tmp_path, records.reverse(), key="cd" * 32, shards=5)
    assert_frame_equal(
        *(export_table(built, "routines").sort("subscriber") for built in (namespace, other)), abs_tol=0.005
    )


def test_new_records_fold_in_only_their_subscribers_and_topics_are_stable(records, tmp_path):
    namespace = build_namespace(tmp_path, records)
    previous_patterns = read_patterns(namespace)
    model_state.delete_all_state(namespace)
    assert run_shard_jobs(namespace, "routines")["folded_in"] == 600
    assert (np.corrcoef(previous_patterns.hour.T, read_patterns(namespace).hour.T).diagonal(8) > 0.9).all()
    assert run_shard_jobs(namespace, "routines") is None
    relocated, first_s = TRUTH["subscriber"][0], int(START.timestamp()) - engine_harness.START_S
    hours = [24 * day + hour for day in range(12) for hour in (*range(9), *range(16, 24)) for _ in range(3)]
    sightings = [
        engine_harness.make_record(first_s + 3600 * hour + n, relocated, None, "data", cell="new")
        for n, hour in enumerate(hours)
    ]
    engine_harness.StreamHarness(namespace).apply_records(sightings).commit()
    assert run_shard_jobs(namespace, "routines")["folded_in"] == 1
    assert layout.read_routine(namespace, namespace.secret.compute_pseudonym(relocated))["home"] == "new"


def test_a_small_ingest_defers_only_small_changes_until_the_next_refresh(records, tmp_path):
    namespace = build_namespace(tmp_path, records)
    stream, first_s = engine_harness.StreamHarness(namespace), int(START.timestamp()) - engine_harness.START_S
    event_counts = records["caller"].drop_nulls().value_counts(sort=True)
    event_counts = event_counts.filter(pl.col("caller").is_in(TRUTH["subscriber"].implode()))
    busiest, quietest = event_counts["caller"][0], event_counts["caller"][-1]
    customers = pl.concat([TRUTH.select("subscriber"), pl.DataFrame({"subscriber": ["newcomer"]})])
    reference_tables.write_table(namespace, "customers", customers.with_columns(opted_out=False))
    run_shard_jobs(namespace, "routines", "population")

    def ingest_nights(subscriber, days):
        stream.apply_records(
            [
                engine_harness.make_record(first_s + 86400 * day + 7200, subscriber, None, "data", cell="new")
                for day in days
            ]
        ).commit()
        return run_shard_jobs(namespace, "population", "routines", may_defer=True)

    assert ingest_nights(busiest, [0]) is None
    assert ingest_nights(quietest, range(6))["folded_in"] == 1
    assert ingest_nights("newcomer", range(5))["folded_in"] == 1
    assert layout.read_routine(namespace, namespace.secret.compute_pseudonym("newcomer"))["home"] == "new"
    assert run_shard_jobs(namespace, "population", may_defer=True) is None
    assert run_shard_jobs(namespace, "routines")["folded_in"] == 1
    assert run_shard_jobs(namespace, "population")["residents"] > 0


def test_visit_log_equals_the_visits_of_its_records(namespace):
    events = ShardEvents(namespace, 0, range(MAX_DAY_COUNT))
    subscribers = np.unique(events.subscribers)[::2]
    rows = np.concatenate([rows for _, rows in events.iter_days(np.isin(events.subscribers, subscribers))])
    event_counts = np.bincount(np.searchsorted(subscribers, events.subscribers[rows["edge"]]))
    event_counts[5] += 2  # as after a retraction between the two reads
    rows_by_day = ((day, events.read_stored_rows(day)) for day in events.days)
    visit_log = VisitLog(events, subscribers, event_counts, rows_by_day)
    assert len(rows) > 1000 and not visit_log.has_all_events
    rows, first_monday = rows[rows["cell"] >= 0], events.days[0] - (events.days[0] + 3) % 7
    expected = Visits.from_records(
        len(subscribers),
        np.searchsorted(subscribers, events.subscribers[rows["edge"]]),
        rows["cell"],
        rows["day"].astype(int) - first_monday,
        rows["hour"],
    ).select_subscribers(np.arange(3, len(subscribers)))
    np.testing.assert_equal(asdict(visit_log.build_visits(3, len(subscribers))), asdict(expected))


def test_population_tables_match_the_places_export_and_suppress_small_counts(namespace):
    places = export_table(namespace, "places")
    for table, role in (("residents", "home"), ("workers", "work")):
        published = export_table(namespace, table)
        expected = places.drop_nulls(role).group_by(area=role).len().filter(pl.col("len") > 15).sort("area")
        assert published.filter(by="all").select("area", "subscribers").rows() == expected.rows() != []
        assert published["subscribers"].min() > 15
        assert published.select((pl.col("lower") < pl.col("corrected")).all()).item()


def test_commutes_are_counted_by_area_and_by_gender(tmp_path):
    namespace = engine_harness.create_namespace(tmp_path / "store.db")
    homes = ["north"] * 20 + ["north too"] * 20 + ["south"] * 3
    day_plan = ((0, 23), (1, 10), (1, 14))
    sightings = [
        engine_harness.make_record(
            86400 * day + 3600 * (hour - 1), str(n), None, "data", cell=(home, "office")[at_work]
        )
        for n, home in enumerate(homes)
        for day in range(4)
        for at_work, hour in day_plan
    ]
    engine_harness.ingest_records(namespace, sightings)
    masts = "cell,latitude,longitude\nnorth,45.5,9.2\nnorth too,45.5,9.2\nsouth,45.48,9.2\noffice,45.49,9.2\n"
    (tmp_path / "cells.csv").write_text(masts)
    load_table(namespace, "cells", [tmp_path / "cells.csv"])
    rows, transaction = np.zeros(40, demographics.get_row_dtype()), Transaction()
    rows["age"]["answer"], rows["gender"]["answer"] = -1, np.arange(40) < 18
    demographics.write_predictions(
        namespace,
        transaction,
        namespace.secret.compute_pseudonyms(list(map(str, range(40)))),
        rows,
    )
    namespace.store.commit(transaction)
    run_shard_jobs(namespace, "routines", "population")
    expected = [("all", 40), ("female", 22), ("male", 18), ("works_away", 40)]
    assert export_table(namespace, "residents").select("group", "subscribers").rows() == expected
    # The office's 43 workers, less this flow, would disclose the three from the south.
    assert export_table(namespace, "commutes").filter(by="all").is_empty()

    reference_tables.write_table(
        namespace, "customers", pl.DataFrame({"subscriber": map(str, range(40)), "opted_out": False})
    )
    run_shard_jobs(namespace, "routines", "population")
    assert export_table(namespace, "commutes").select("group", "subscribers").rows() == expected


def test_an_export_reports_suppression_and_a_coarser_grid_avoids_it(records, tmp_path, capsys):
    def export_commutes():
        run_shard_jobs(namespace, "population")
        return export_table(namespace, "commutes"), capsys.readouterr().err

    namespace = build_namespace(tmp_path, records)
    reference_tables.write_table(
        namespace, "cells", tables.build_cells(CITY).with_columns(valid_from=NO_DATE, valid_to=NO_DATE)
    )
    commuters = export_table(namespace, "places").drop_nulls(["home", "work"]).height
    table, note = export_commutes()
    assert table.is_empty()
    assert note.startswith("Every row is withheld") and "celltide load grid" in note
    assert f"at least {commuters // 100 * 100} subscribers" in note and str(commuters) not in note

    halves = [
        {"properties": {"area": name}, "geometry": box(west, 45, west + 1, 46).__geo_interface__}
        for name, west in (("west", 8.19), ("east", 9.19))
    ]
    (tmp_path / "halves.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": halves}))
    load_table(namespace, "grid", [tmp_path / "halves.geojson"])
    table, note = export_commutes()
    assert table.filter(by="all")["subscribers"].sum() == commuters
    assert note.startswith("Rows may be missing") and "at least" not in note


def test_students_are_reported_as_under_represented(namespace):
    verdicts = dict(export_table(namespace, "bias").select("group", "verdict").rows())
    assert (verdicts["student"], verdicts["worker"]) == ("under-represented", "over-represented")


def test_evaluation_and_report(namespace, capsys):
    result = evaluate_routines(namespace, GraphView(namespace))
    model, *baselines = (row["accuracy"] for row in result.location_scores)
    assert model > max(baselines)
    assert result.home_work_scores[0]["home"] > 0.99
    assert result.home_work_scores[0]["false_work"] < 0.05
    command.run_evaluate_routines(namespace.settings)
    assert "under-represented" in capsys.readouterr().out
    section = report.build_section(namespace, GraphView(namespace))
    assert len(section.figures + section.technical_figures) == 6


def test_records_without_cells_give_empty_places(tmp_path, capsys):
    namespace = engine_harness.create_namespace(tmp_path / "store.db")
    engine_harness.ingest_records(namespace, [engine_harness.make_record(0)])
    assert export_table(namespace, "commutes").is_empty()
    assert "celltide refresh" in capsys.readouterr().err
    graph_view = GraphView(namespace)
    run_shard_jobs(namespace, "routines", "population")
    assert sorted(
        export_table(namespace, "places").select("subscriber", "home", "work", "routine").rows()
    ) == [
        ("a", None, None, None),
        ("b", None, None, None),
    ]
    assert export_table(namespace, "commutes").is_empty()
    assert "too few subscribers have a known home and workplace" in capsys.readouterr().err
    assert report.build_section(namespace, graph_view).missing_inputs
    with pytest.raises(CelltideError, match="cells"):
        evaluate_routines(namespace, graph_view)


def test_surveys_as_curves_and_as_diaries(tmp_path):
    namespace = engine_harness.create_namespace(tmp_path / "store.db")
    load_survey(
        namespace, tmp_path, "group,share,hour,home,work\nA,30,0,1,0\nA,30,12,0,1\nHousewives,10,,,\n"
    )
    survey = Survey.from_table(reference_tables.read_table(namespace, "survey"))
    assert (survey.shares.tolist(), survey.curve_sources) == ([0.75, 0.25], ["survey", "typical"])
    assert survey.curves[0, 18].tolist() == [0.5, 0.5, 0]
    diary = "group,person,start,end,place\na,x,18:00,8:30,home\na,x,09:00,17:00,School\n"
    _, notes = load_survey(namespace, tmp_path, diary + "b,y,0,24,home\nb,z,0,24,home\nb,z,noon,13:00,work\n")
    survey = Survey.from_table(reference_tables.read_table(namespace, "survey"))
    assert np.allclose(survey.shares, [1 / 3, 2 / 3])
    assert survey.curves[0, [8, 9]].tolist() == [[0.5, 0, 0.5], [0, 1, 0]]
    assert "line 6" in notes[0]


@pytest.mark.parametrize(
    ("group", "kind"),
    [
        ("Warehouse workers", "worker"),
        ("Working mothers", "worker"),
        ("stay_at_home", "homemaker"),
        ("Not employed", "other"),
        ("Not in employment", "other"),
        ("No income", "other"),
        ("nonworkers", "other"),
    ],
)
def test_a_group_name_selects_its_typical_curves(tmp_path, group, kind):
    namespace = engine_harness.create_namespace(tmp_path / "store.db")
    load_survey(namespace, tmp_path, f"group,share\n{group},1\nstudents,1\n")
    assert (
        Survey.from_table(reference_tables.read_table(namespace, "survey")).curves[0] == TYPICAL_CURVES[kind]
    ).all()


def test_a_homes_table_with_no_known_subscriber_is_named_in_the_error(tmp_path):
    namespace = engine_harness.create_namespace(tmp_path / "store.db")
    engine_harness.ingest_records(
        namespace, [engine_harness.make_record(86400 * day, cell="C1") for day in range(3)]
    )
    reference_tables.write_table(
        namespace, "homes", pl.DataFrame({"subscriber": ["z"], "home": "C1", "work": "C2"})
    )
    with pytest.raises(CelltideError, match="homes table"):
        evaluate_routines(namespace, GraphView(namespace))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("group,share\nworker,1\nfarmer,1\n", "'farmer' has no daily curves"),
        ("group,share\nmale workers,1\nfemale workers,1\n", "cannot tell them apart"),
        ("group,share\nworker,1\nstudent,0\n", "above zero"),
        ("group,share\nworker,1\n", "two groups"),
    ],
)
def test_an_invalid_survey_is_rejected_on_load(tmp_path, text, expected_message):
    with pytest.raises(CelltideError, match=expected_message):
        load_survey(engine_harness.create_namespace(tmp_path / "store.db"), tmp_path, text)


def test_exports_omit_an_opted_out_customer_before_the_next_refresh(records, tmp_path):
    namespace = build_namespace(tmp_path, records)
    row_counts = {name: export_table(namespace, name).height for name in ("places", "routines")}
    customers = tables.build_customers(CITY)
    reference_tables.write_table(namespace, "customers", customers.with_columns(opted_out=True))
    for name, row_count in row_counts.items():
        assert row_count > 0 and export_table(namespace, name).is_empty()
