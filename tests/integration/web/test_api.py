import json
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from celltide import Client
from celltide.settings import Settings
from celltide.web.cache import CACHE_TTL_S
from scripts.servers import Redis
from streams.runtime.scheduler.service import refresh_models
from tests.support.engine_harness import create_namespace, ingest_records
from tests.support.small_namespace import (
    AGGREGATE_TOKEN,
    SLOT_COUNT,
    SUBSCRIBER_TOKEN,
    copy_with_tokens,
    get_square_centre,
    make_auth_headers,
    make_calls,
    populate_namespace,
)


def get_error(response):
    return response.status_code, response.json()["error"]


def iter_events(response):
    deadline = time.monotonic() + 30  # comments keep a stream alive, so a read's timeout would never come
    for line in response.iter_lines():
        assert time.monotonic() < deadline
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield name, json.loads(line.removeprefix("data: "))


def test_the_api_gives_the_clients_answers(small_namespace, start_server):
    client, (latitude, longitude) = Client(small_namespace.settings), get_square_centre("3-4")
    with httpx.Client(base_url=start_server(small_namespace.settings)) as http:
        for path, expected in {
            "forecasts/3-2": client.forecast("3-2"),
            "forecasts?area=3-3&area=0-0": client.forecasts(["3-3", "0-0"]),
            f"forecasts?latitude={latitude}&longitude={longitude}": client.forecasts(["3-4"]),
            "forecasts?bbox=9,45,9.001,45.001": client.forecasts(["0-0"]),
            "forecasts?area=3-3&area=0-0&to=%2B1h&summarize=true": client.forecasts(
                ["3-3", "0-0"], end="+1h", summarize=True
            ),
            "activity?minutes=-60": client.activity(-60),
            "activity/3-3": client.history("3-3"),
            "zones": client.zones(),
        }.items():
            assert http.get(f"/v1/{path}").json() == expected
        assert get_error(http.get("/v1/forecasts?latitude=45")) == (400, "bad_request")
        assert get_error(http.get("/v1/forecasts?latitude=0&longitude=0")) == (404, "unknown_area")
        assert get_error(http.get("/v1/activity?minutes=15")) == (400, "bad_request")


@pytest.mark.redis
def test_server_handles_an_empty_store_a_refresh_and_an_unreachable_store(tmp_path, start_server):
    with Redis(tmp_path) as redis:
        url = start_server(Settings(store=redis.address, namespace="a")) + "/v1/forecasts/"
        assert get_error(httpx.get(url + "3-3")) == (409, "no_data_yet")
        namespace = create_namespace(redis.address, namespace="a")
        for slot, subscriber_count in enumerate([20, 30, 40]):
            ingest_records(namespace, make_calls([slot], {"3-3": subscriber_count, "a/b c?": 1}))
            refresh_models(namespace)
            time.sleep(CACHE_TTL_S)
            assert [httpx.get(url + "3-3").json()["activity"] for _ in range(5)] == [subscriber_count] * 5
        assert httpx.get(url + "a%2Fb%20c%3F").json()["area"] == "a/b c?"
        assert get_error(httpx.get(url + "nowhere")) == (404, "unknown_area")
    time.sleep(CACHE_TTL_S)
    assert get_error(httpx.get(url + "3-3")) == (503, "store_unreachable")


def test_cached_responses_are_equal_and_still_suppressed(small_namespace, start_server):
    client, requested_areas = Client(copy_with_tokens(small_namespace.settings)), []
    expected, forecast = client.forecast("3-2"), client.forecast
    client.forecast = lambda area: requested_areas.append(area) or forecast(area)
    with httpx.Client(base_url=start_server(client) + "/v1/forecasts/") as http:
        for _ in range(50):
            assert http.get("3-2", headers=make_auth_headers(SUBSCRIBER_TOKEN)).json() == expected
            assert http.get("3-4", headers=make_auth_headers(AGGREGATE_TOKEN)).json()["subscribers"] == 16
            assert get_error(http.get("3-2", headers=make_auth_headers(AGGREGATE_TOKEN))) == (403, "withheld")
    assert requested_areas.count("3-4") < 25


def test_the_stream_sends_new_forecasts_and_alerts_within_the_callers_scope(tmp_path, start_server):
    namespace = populate_namespace(create_namespace(tmp_path / "store.db"), tmp_path)
    url = start_server(copy_with_tokens(namespace.settings)) + "/v1/stream?area=3-3&area=0-0"
    assert get_error(httpx.get(url + "&area=nowhere", headers=make_auth_headers(SUBSCRIBER_TOKEN))) == (
        404,
        "unknown_area",
    )
    with (
        httpx.stream(
            "GET", url, headers=make_auth_headers(SUBSCRIBER_TOKEN), timeout=60
        ) as subscriber_stream,
        httpx.stream("GET", url, headers=make_auth_headers(AGGREGATE_TOKEN), timeout=60) as aggregate_stream,
    ):
        subscriber_stream, aggregate_stream = iter_events(subscriber_stream), iter_events(aggregate_stream)

        def read_events(stream, count):
            return [(name, data.get("area")) for name, data in (next(stream) for _ in range(count))]

        assert read_events(subscriber_stream, 3) == [
            ("refresh", None),
            ("forecast", "3-3"),
            ("forecast", "0-0"),
        ]
        assert read_events(aggregate_stream, 2) == [("refresh", None), ("forecast", "3-3")]
        ingest_records(
            namespace,
            make_calls(range(SLOT_COUNT, SLOT_COUNT + 3), {"3-3": 400, "3-4": 16, "3-2": 15, "0-0": 3}),
        )
        refresh_models(namespace)
        assert read_events(subscriber_stream, 3) == [
            ("refresh", None),
            ("forecast", "3-3"),
            ("forecast", "0-0"),
        ]
        assert read_events(aggregate_stream, 2) == [("refresh", None), ("forecast", "3-3")]
        for stream in (subscriber_stream, aggregate_stream):
            name, alert = next(event for event in stream if event[1].get("area") == "3-3")
            assert (name, alert["kind"], alert["active"]) == ("alert", "surge", True)


def test_client_updates_start_with_the_current_state(small_namespace):
    client = Client(small_namespace.settings)
    updates = client.updates(["3-3"])
    assert next(updates).data["origin"] == client.forecast("3-3")["origin"]
    assert next(updates) == ("forecast", client.forecast("3-3"))


@pytest.mark.parametrize("token", [SUBSCRIBER_TOKEN, AGGREGATE_TOKEN])
def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(
    small_namespace, start_server, token, tmp_path
):
    if token == AGGREGATE_TOKEN:  # one run has generated areas, and the other a real one
        (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.area" = "3-3"')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    result = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run"),
            start_server(copy_with_tokens(small_namespace.settings)) + "/openapi.json",
            *("--header", f"Authorization: Bearer {token}", "--checks", checks),
            *("--exclude-path", "/v1/stream", "--phases", "coverage,fuzzing"),
            *("--max-examples", "12", "--seed", "1"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr
