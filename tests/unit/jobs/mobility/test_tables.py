"""The unsuppressed counts, against FlowKit's published ones and against the oracle."""

import json
import random
import statistics
from collections import Counter, defaultdict
from datetime import date, datetime, timedelta
from itertools import batched, groupby
from operator import itemgetter
from zoneinfo import ZoneInfo

import pytest

from celltide.mobility import INDICATOR_TABLE, MobilityRequest
from celltide.privacy.mobility_tables import PREVIOUS_RESIDENTS, decode_rows
from streams.admin.load import load_geography_file, load_table
from streams.jobs.export_tables import ExportOptions, iter_export_frames, iter_formatted_frames
from streams.jobs.mobility import indicator_metric
from streams.jobs.mobility.periods import join_tasks
from streams.jobs.mobility.queries import MobilityQuery
from streams.runtime.ingest.pipeline import ingest_files
from tests.support import mobility_oracle as oracle
from tests.support.engine_harness import START_S, TIMEZONE, StreamHarness, create_namespace, make_record

ZONE = ZoneInfo(TIMEZONE)
DEGREES_BY_CELL = {"a": (45.1, 9.1), "b": (45.1, 9.1), "c": (45.2, 9.3), "d": (45.2, 9.7), "e": (46.5, 9.2)}
# The cell `e` is in no district, and `unlisted` is not in the cells table.
AREAS_BY_GEOGRAPHY = {
    "cell": {cell: cell for cell in [*DEGREES_BY_CELL, "unlisted"]},
    "site": {"a": "S1", "b": "S1", "c": "S2", "d": "S3", "e": "S4", "unlisted": "unlisted"},
    "districts": {"a": "west", "b": "west", "c": "west", "d": "east"},
}
TABLES = (
    *("presence", "unmoving", "trips", "consecutive_trips", "modal_residents", "active_residents"),
    *("visitors", "relocations", "inflows", "outflows"),
)


def count_unsuppressed(namespace, table_names, **options):
    """Return `(period, {table: {(origin, destination): (count, value)}})` for each period of `options`.

    The tables' totals are under ``totals``.
    """
    results = defaultdict(lambda: {"totals": {}})
    queries = [MobilityQuery(namespace, MobilityRequest(name, **options)) for name in table_names]
    tasks = [
        join_tasks([task for task, _ in period_tasks])
        for period_tasks in zip(*(query.list_tasks() for query in queries), strict=True)
    ]
    merger = queries[0].count_shards(tasks)
    areas = merger.area_names[options["geography"]].to_list()
    for index, task in enumerate(tasks):
        for name, table in merger.sum_counts(index, task)[options["geography"]].items():
            values = table.values.get("value", table.counts)
            rows = zip(*decode_rows(table.keys), table.counts, values, strict=True)
            results[task.period][name, "presence"] = +Counter(dict(zip(areas, table.presence, strict=False)))
            results[task.period]["totals"][name] = table.total
            results[task.period][name] = {
                (areas[origin], areas[destination]): row for origin, destination, *row in rows
            }
    return results.items()


def test_flowkit_trip_counts(tmp_path, data_dir):
    namespace = create_namespace(tmp_path / "store.db", timezone="UTC", format="flowkit")
    ingest_files(
        namespace, sorted([*data_dir.glob("flowkit/calls_*.csv"), *data_dir.glob("flowkit/sms_*.csv")])
    )
    options = {
        "start": "2016-01-01 13:30:30",
        "end": "2016-01-07 16:25:00",
        "period": "all",
        "geography": "cell",
    }
    pairs = [("0RIMKYtf", "ZOsVSeQS"), ("0RIMKYtf", "YrCNbyNK")]
    ((_, tables),) = count_unsuppressed(namespace, ["trips", "consecutive_trips"], **options)
    assert [tables[name][pair][0] for name in ("trips", "consecutive_trips") for pair in pairs] == [
        162,
        59,
        17,
        2,
    ]
    for name, expected_counts in {"trips": [162, 59], "consecutive_trips": [17, None]}.items():
        (frame,) = iter_export_frames(namespace, name, ExportOptions(**options))
        counts = {(origin, destination): count for _, origin, destination, count, *_ in frame.rows()}
        assert [counts.get(pair) for pair in pairs] == expected_counts


@pytest.fixture(scope="module", params=range(2))
def random_feed(request, tmp_path_factory):
    """Calls over 16 days that span a month's end and a clock change, shuffled, with repeats and ties."""
    rng, directory = random.Random(request.param), tmp_path_factory.mktemp("mobility")
    namespace = create_namespace(directory / "store.db", shards=1 + 2 * request.param)
    cells = [f"{cell},{y},{x},{AREAS_BY_GEOGRAPHY['site'][cell]}" for cell, (y, x) in DEGREES_BY_CELL.items()]
    (directory / "cells.csv").write_text("\n".join(["cell,latitude,longitude,site", *cells]))
    features = [
        {
            "properties": {"area": name},
            "geometry": {
                "type": "Polygon",
                "coordinates": [[[x, 45], [x + 0.5, 45], [x + 0.5, 46], [x, 46], [x, 45]]],
            },
        }
        for name, x in {"west": 9, "east": 9.5}.items()
    ]
    (directory / "districts.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": features})
    )
    load_table(namespace, "cells", [directory / "cells.csv"])
    load_geography_file(namespace, "districts", [directory / "districts.geojson"])
    records = [
        make_record(
            rng.randrange(16 * 12 - 1) * 7200 + rng.choice([0, 0, 3599]),
            f"subscriber{int(20 * rng.random() ** 3)}",
            f"contact{index}",
            duration=rng.randrange(1, 99),
            cell=rng.choice([*AREAS_BY_GEOGRAPHY["cell"], None]),
        )
        for index in range(600)
    ]
    harness, arrivals = StreamHarness(namespace), records + records[:50]
    rng.shuffle(arrivals)
    for batch in batched(arrivals, 130, strict=True):
        harness.apply_records(batch).commit(checkpoint=rng.random() < 0.5)
    return namespace, records


def list_oracle_events(records, geography, hours=range(24)):
    return [
        (record["caller"], time, record["cell"] or "", AREAS_BY_GEOGRAPHY[geography].get(record["cell"]))
        for record in records
        if (time := datetime.fromtimestamp(record["time"], ZONE)).hour in hours
    ]


@pytest.mark.parametrize(
    ("options", "expected_bounds"),
    [
        (
            {"period": "day", "geography": "cell"},
            [str(date(2025, 3, 24) + timedelta(day))[5:] for day in range(18)],
        ),
        (
            {"period": "week", "geography": "site", "home_rule": "commonest"},
            ["03-17", "03-24", "03-31", "04-07", "04-14"],
        ),
        (
            {"period": "week", "geography": "site", "home_rule": "commonest", "tie_break": "earlier"}
            | {"subset": "active", "subset_days": 5, "min_active_days": 4, "start": "2025-03-31"},
            ["03-24", "03-31", "04-07", "04-14"],
        ),
        (
            {"period": "day", "geography": "cell", "subset": "new", "subset_days": 1}
            | {"start": "2025-04-02", "end": "2025-04-05"},
            ["04-01", "04-02", "04-03", "04-04", "04-05"],
        ),
        (
            {"period": "month", "geography": "districts", "hours": "20-6"},
            ["02-01", "03-01", "04-01", "05-01"],
        ),
        (
            {"period": "hour", "geography": "cell", "start": "2025-03-30T01:00", "end": "2025-03-30T05:00"},
            [f"03-30T0{hour}:00" for hour in (0, 1, 3, 4, 5)],
        ),
        (
            {"period": "all", "geography": "districts", "start": "2025-04-03T12:00", "end": "2025-04-07"},
            ["03-31", "04-03T12:00", "04-07"],
        ),
    ],
)
def test_every_table_equals_the_oracle(random_feed, options, expected_bounds):
    namespace, records = random_feed
    rule, hours = (
        options.get("home_rule", "last"),
        [*range(20, 24), *range(6)] if "hours" in options else range(24),
    )
    events = all_events = list_oracle_events(records, options["geography"], hours)
    tie_break = options.get("tie_break", "later")
    bounds = [datetime.fromisoformat(f"2025-{bound}").replace(tzinfo=ZONE) for bound in expected_bounds]
    results = count_unsuppressed(namespace, [*TABLES, "distance"], **options)
    for (period, tables), previous_start, start, end in zip(
        results, bounds[:-2], bounds[1:-1], bounds[2:], strict=True
    ):
        assert period.calendar_start_s == start.timestamp()
        if subset := options.get("subset"):
            events = oracle.select_subset(
                all_events, start, subset, options["subset_days"], options.get("min_active_days")
            )
            assert 0 < len(events) < len(all_events)
        shares = [
            oracle.count_tables(list(own_events), previous_start, start, end, rule, tie_break)
            for _, own_events in groupby(sorted(events, key=itemgetter(0)), itemgetter(0))
        ]
        expected = {name: sum((share[name] for share in shares), Counter()) for name in TABLES}
        for name in TABLES:
            assert tables["totals"][name] == sum(bool(share[name]) for share in shares), (name, start)
            assert {pair: count for pair, (count, _) in tables[name].items()} == expected[name], (name, start)
        previous_tracks = oracle.select_tracks(events, previous_start, start).values()
        presence = Counter(area for track in previous_tracks for area in {area for _, area in track})
        assert tables[PREVIOUS_RESIDENTS, "presence"] == presence, start
        assert {home: km for (home, _), (_, km) in tables["distance"].items()} == pytest.approx(
            oracle.compute_mean_distances(events, start, end, DEGREES_BY_CELL, rule, tie_break), abs=1e-3
        )


@pytest.mark.parametrize(
    ("metric", "statistic", "measure", "summarize"),
    [
        ("activity", "mean", len, statistics.fmean),
        ("call_seconds", "median", lambda calls: sum(call["duration"] for call in calls), statistics.median),
        ("contacts", "sum", lambda calls: len({call["callee"] for call in calls}), sum),
        (
            "active_days",
            "std",
            lambda calls: len({datetime.fromtimestamp(call["time"], ZONE).date() for call in calls}),
            statistics.pstdev,
        ),
    ],
)
def test_metrics_by_home_area_equal_the_oracle(random_feed, metric, statistic, measure, summarize):
    namespace, records = random_feed
    start, values = datetime.fromtimestamp(START_S, ZONE), defaultdict(list)
    homes = oracle.find_homes(list_oracle_events(records, "site"), start, start + timedelta(17), "last")
    for subscriber, home in homes.items():
        values[home].append(measure([record for record in records if record["caller"] == subscriber]))
    ((_, tables),) = count_unsuppressed(
        namespace, ["metric_by_area"], period="all", geography="site", metric=metric, statistic=statistic
    )
    rows = {home: row for (home, _), row in tables["metric_by_area"].items()}
    assert {home: count for home, (count, _) in rows.items()} == Counter(homes.values())
    assert {home: value for home, (_, value) in rows.items()} == pytest.approx(
        {home: summarize(part) for home, part in values.items()}, abs=1e-3
    )


@pytest.mark.parametrize(
    ("metric", "column", "statistic", "summarize"),
    [
        ("radius_of_gyration", "radius_of_gyration__allweek__allday__mean", "mean", statistics.fmean),
        (*["interevent_time__allweek__allday__call__mean__mean"] * 2, "median", statistics.median),
        (*["call_duration__weekend__night__call__max__mean"] * 2, "std", statistics.pstdev),
    ],
)
def test_indicators_by_home_area_equal_their_export(
    random_feed, monkeypatch, metric, column, statistic, summarize
):
    monkeypatch.setattr(indicator_metric, "MAX_EVENTS_PER_PASS", 40)
    namespace, records = random_feed
    start, end = datetime(2025, 3, 29, 12, tzinfo=ZONE), datetime(2025, 4, 3, 12, tzinfo=ZONE)
    bounds, values = {"start": start.isoformat(), "end": end.isoformat()}, defaultdict(list)
    options = ExportOptions(groupby="all", brief="allday" in column, **bounds)
    frames = iter_formatted_frames(namespace.settings, "indicators", options, True)
    indicators = dict(row for frame in frames for row in frame.select("subscriber", column).rows())
    for subscriber, home in oracle.find_homes(
        list_oracle_events(records, "site"), start, end, "last"
    ).items():
        if indicators[subscriber] is not None:
            values[home].append(indicators[subscriber])
    ((_, tables),) = count_unsuppressed(
        namespace,
        ["metric_by_area"],
        period="all",
        geography="site",
        metric=metric,
        statistic=statistic,
        **bounds,
    )
    rows = {home: row for (home, _), row in tables[INDICATOR_TABLE].items()}
    assert tables["totals"][INDICATOR_TABLE] == sum(map(len, values.values())) > 5
    assert {home: count for home, (count, _) in rows.items()} == {
        home: len(part) for home, part in values.items()
    }
    assert {home: value for home, (_, value) in rows.items()} == pytest.approx(
        {home: summarize(part) for home, part in values.items()}, abs=1e-3
    )
