"""An aggregate token learns neither a cell that one subscriber used, nor what one subscriber changes."""

import json

import httpx
import pytest

from celltide import Client
from streams.admin.forget import forget_subscribers
from streams.admin.load import load_table
from streams.runtime.scheduler.service import refresh_models
from tests.support.engine_harness import create_namespace, ingest_records, make_record
from tests.support.small_namespace import (
    AGGREGATE_TOKEN,
    copy_with_tokens,
    get_square_centre,
    make_auth_headers,
    make_calls,
    make_phone_number,
)

SLOT_COUNT, LATE_SLOT = 4 * 144, 4 * 144 - 20
SUBSCRIBER_COUNTS = {"1-1": 60, "2-2": 16}


@pytest.fixture
def connect_aggregate(start_server):
    def create_http_client(namespace):
        url = start_server(copy_with_tokens(namespace.settings)) + "/v1/"
        return httpx.Client(base_url=url, headers=make_auth_headers(AGGREGATE_TOKEN))

    return create_http_client


def test_cell_of_one_subscriber_looks_like_no_cell(tmp_path, connect_aggregate):
    """There is no cells table. The grid has the squares `busy`, `quiet` and `empty`, and lacks `a`."""
    namespace = create_namespace(tmp_path / "store.db", shards=1)
    features = [
        {
            "type": "Feature",
            "properties": {"area": name},
            "geometry": {"type": "Polygon", "coordinates": [[[x, 45], [x + 0.01, 45], [x, 45.01], [x, 45]]]},
        }
        for name, x in {"busy": 9, "quiet": 9.01, "empty": 9.02}.items()
    ]
    (tmp_path / "grid.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    load_table(namespace, "grid", [tmp_path / "grid.geojson"])
    records = [call | {"cell": "busy"} for call in make_calls(range(3), {"1-1": 16})]
    records += [make_record(60 + n, "alone", "other", cell=cell) for n, cell in enumerate(("a", "quiet"))]
    ingest_records(namespace, records + make_calls(range(3), {"2-2": 16}))
    refresh_models(namespace)
    assert Client(namespace.settings).activity()["areas"] == ["a", "2-2", "busy", "quiet"]

    with connect_aggregate(namespace) as http:
        snapshot = http.get("activity").json()
        assert (snapshot["areas"], snapshot["subscribers"]) == (["2-2", "busy"], [16, 16])
        for path in ("areas", "geographies/grid"):
            assert [shape["properties"]["area"] for shape in http.get(path).json()["features"]] == ["busy"]
        points = [http.get(f"forecasts?latitude=45.001&longitude={x}") for x in (9.001, 9.011, 9.021)]
        assert [response.status_code for response in points] == [200, 404, 404]
        assert http.get("forecasts?bbox=9,45,10,46").json()["withheld"] == 0
        for path, expected_status in {
            "forecasts/{}": 403,
            "forecasts/{}?to=%2B1h": 403,
            "forecasts/{}?geography=cell&to=%2B2d": 403,
            "activity/{}": 403,
            "track-record/{}": 403,
            "forecasts?area=busy&area={}": 200,
            "forecasts?area=busy&area={}&to=%2B1h": 200,
        }.items():
            withheld, unknown = (http.get(path.format(name)) for name in "ab")
            assert (withheld.status_code, withheld.json()) == (expected_status, unknown.json()), path
        assert (len(unknown.json()["areas"]), unknown.json()["withheld"]) == (1, 1)
        for name in "ab":
            assert http.post("segments/count", json={"home": [name]}).json()["subscribers"] is None
            with http.stream("GET", f"stream?area={name}") as response:
                assert response.status_code == 200

        ingest_records(namespace, [make_record(600, "late", "other", cell="busy")])
        refresh_models(namespace)
        histories = Client(namespace.settings).history("busy"), http.get("activity/busy").json()
        assert [history["slots"][1]["subscribers"] for history in histories] == [17, 16]


def test_only_a_substantial_revision_reaches_the_aggregate_scope(tmp_path, connect_aggregate):
    namespace = create_namespace(tmp_path / "store.db", timezone="UTC", shards=1)
    rows = [f"{cell},{','.join(map(str, get_square_centre(cell)))}" for cell in SUBSCRIBER_COUNTS]
    (tmp_path / "cells.csv").write_text("\n".join(["cell,latitude,longitude", *rows]))
    load_table(namespace, "cells", [tmp_path / "cells.csv"])
    ingest_records(namespace, make_calls(range(SLOT_COUNT), SUBSCRIBER_COUNTS))
    refresh_models(namespace)
    client = Client(namespace.settings)
    area = client.population("residents")["rows"][0]["area"]
    paths = [
        *(f"activity/{area}", "activity?minutes=-190", "map?time=-200m&geography=site"),
        *(f"track-record/{area}", "track-record/2-2?geography=cell", "population/residents", "zones"),
    ]

    def count_residents(answer):
        return sum(row["subscribers"] for row in answer["rows"] if row["by"] == "all")

    def get_late_slot(answer):
        return answer["slots"][LATE_SLOT - SLOT_COUNT]["subscribers"]

    with connect_aggregate(namespace) as http:
        assert [http.get(f"{route}/nowhere").status_code for route in ("forecasts", "activity")] == [404, 404]

        def read_answers():
            answers = {path: http.get(path).json() for path in paths}
            answers["segment"] = http.post("segments/count", json={}).json()
            for path in paths[1:3]:  # levels follow the current thresholds
                del answers[path]["level"]
            return answers

        first = read_answers()
        assert first["population/residents"] == client.population("residents")
        assert first["zones"]["features"] == client.zones()["features"] != []
        assert first[f"activity/{area}"]["slots"] == client.history(area)["slots"]
        assert (count_residents(first["population/residents"]), first["segment"]["subscribers"]) == (76, 76)

        ingest_records(namespace, [make_record(600 * LATE_SLOT, "late", "other", cell="1-1")])
        refresh_models(namespace)
        assert get_late_slot(client.track_record("1-1", geography="cell")) == 61
        assert read_answers() == first

        list(forget_subscribers(namespace.settings, [make_phone_number("2-2", 3)]))
        assert get_late_slot(client.track_record("2-2", geography="cell")) == 14  # with its caller
        assert count_residents(client.population("residents")) == 60
        assert read_answers() == first

        ingest_records(namespace, [call | {"cell": "2-2"} for call in make_calls([LATE_SLOT], {"5-5": 30})])
        refresh_models(namespace)
        slots = http.get("track-record/2-2?geography=cell").json()["slots"]
        assert [slot["subscribers"] for slot in slots[LATE_SLOT - 1 : LATE_SLOT + 2]] == [16, 44, 16]
