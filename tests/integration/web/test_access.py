import asyncio
import json
import sqlite3
from contextlib import closing

import httpx
import pytest

from celltide import Client
from celltide.errors import CelltideError
from celltide.privacy.suppression import keep_unchanged
from celltide.settings import Settings
from celltide.web.access import AccessPolicy
from celltide.web.app import create_app
from celltide.web.middleware import PUBLIC_PATHS
from celltide.web.routes import collect_routes
from celltide.web.routing import DeclaredRoute, declare_route
from streams.runtime.ingest.pipeline import ingest_files
from streams.runtime.scheduler.service import refresh_models
from tests.support.engine_harness import create_namespace, ingest_records
from tests.support.small_namespace import (
    AGGREGATE_TOKEN,
    SLOT_COUNT,
    SUBSCRIBER_COUNTS_BY_SQUARE,
    SUBSCRIBER_TOKEN,
    copy_with_tokens,
    make_auth_headers,
    make_calls,
    make_phone_number,
    read_audit_log,
)

PHONE_NUMBER = make_phone_number("3-3", 1)

# Every route needs a row: a request to `small_namespace`, and what an aggregate token gets for it.
#   denied      403 wrong_scope
#   withheld    403 withheld
#   suppressed  an answer that differs from the full one, so the request must cover a small count
#   unchanged   the full answer; the comment says why that is safe
ROUTE_CASES = {
    "GET /v1/forecasts/{area:path}": ("/v1/forecasts/3-2", "withheld"),
    "GET /v1/forecasts": ("/v1/forecasts", "suppressed"),
    "GET /v1/activity": ("/v1/activity", "suppressed"),
    "GET /v1/activity/{area:path}": ("/v1/activity/3-2", "suppressed"),
    "GET /v1/areas": ("/v1/areas", "unchanged"),  # geometry from the reference tables
    "GET /v1/geographies": ("/v1/geographies", "unchanged"),  # names and times only
    "GET /v1/geographies/{name}": ("/v1/geographies/cell", "unchanged"),  # geometry from the cells table
    "GET /v1/map": ("/v1/map?geography=site&time=-1h", "suppressed"),
    "GET /v1/congestion": ("/v1/congestion?to=+2h", "suppressed"),
    "GET /v1/track-record/{area:path}": ("/v1/track-record/3-2?geography=cell", "withheld"),
    "GET /v1/nowcasts/{area:path}": ("/v1/nowcasts/3-3", "denied"),
    "GET /v1/zones": ("/v1/zones", "unchanged"),  # no zone is small; see test_suppression.py
    "GET /v1/alerts": ("/v1/alerts", "unchanged"),  # no alert is active; a test below raises some
    "GET /v1/population/{table}": ("/v1/population/residents", "unchanged"),  # suppressed when stored
    "GET /v1/mobility/{table}": ("/v1/mobility/presence", "suppressed"),  # the open day is omitted
    "GET /v1/session": ("/v1/session", "suppressed"),  # it holds no data, and differs only in `scope`
    "GET /v1/status": ("/v1/status", "suppressed"),
    "GET /v1/stream": ("/v1/stream?area=3-2&area=3-3", "suppressed"),
    "POST /v1/segments/count": ("/v1/segments/count", "suppressed"),
    "POST /v1/segments/members": ("/v1/segments/members", "denied"),
    "POST /v1/subscribers/profile": ("/v1/subscribers/profile", "denied"),
    "POST /v1/subscribers/friends": ("/v1/subscribers/friends", "denied"),
}


@pytest.fixture
def aggregate_http(small_namespace, start_server):
    with httpx.Client(
        base_url=start_server(copy_with_tokens(small_namespace.settings)) + "/v1/",
        headers=make_auth_headers(AGGREGATE_TOKEN),
    ) as http:
        yield http


def send_request(http, method, url, token):
    """Return the status and the JSON body; for an event stream, its first forecast."""
    body = ({"subscriber": PHONE_NUMBER} if "/subscribers/" in url else {}) if method == "POST" else None
    with http.stream(method, url, headers=make_auth_headers(token), json=body) as response:
        if "event-stream" not in response.headers["content-type"]:
            return response.status_code, json.loads(response.read())
        lines = response.iter_lines()
        next(line for line in lines if line == "event: forecast")
        return response.status_code, json.loads(next(lines).removeprefix("data: "))


def find_subscriber_counts(document):
    """Yield every number under a `subscribers` key, at any depth."""
    if isinstance(document, dict):
        counts = document.get("subscribers")
        yield from (
            count for count in (counts if isinstance(counts, list) else [counts]) if count is not None
        )
        document = list(document.values())
    for child in document if isinstance(document, list) else ():
        yield from find_subscriber_counts(child)


def check_route(http, method, url, expected):
    for token in (None, "wrong-token-0123456789"):
        assert send_request(http, method, url, token)[0] == 401
    full_status, full_answer = send_request(http, method, url, SUBSCRIBER_TOKEN)
    assert full_status == 200
    assert {"stream_time", "stale"} <= full_answer.keys()
    status, answer = send_request(http, method, url, AGGREGATE_TOKEN)
    if expected in ("denied", "withheld"):
        assert (status, answer["error"]) == (403, "wrong_scope" if expected == "denied" else "withheld")
        return
    assert status == 200
    assert ("unchanged" if answer == full_answer else "suppressed") == expected
    assert all(count > 15 for count in find_subscriber_counts(answer)), "small count"


def test_every_route_is_declared_and_has_an_access_case():
    routes = create_app(Client(Settings()), AccessPolicy(Settings())).routes
    assert {route.path for route in routes if not isinstance(route, DeclaredRoute)} == PUBLIC_PATHS
    assert {"/", "/docs", "/openapi.json", "/static"} == PUBLIC_PATHS
    declared = [route for route in routes if isinstance(route, DeclaredRoute)]
    assert sorted(f"{''.join(route.methods)} {route.path}" for route in declared) == sorted(ROUTE_CASES)


def test_each_scope_against_each_route(small_namespace, start_server, subtests):
    with httpx.Client(base_url=start_server(copy_with_tokens(small_namespace.settings))) as http:
        for name, (url, expected) in ROUTE_CASES.items():
            with subtests.test(name):
                check_route(http, name.split()[0], url, expected)
    assert read_audit_log(small_namespace)[-1]["who"].startswith("token ")
    assert SUBSCRIBER_TOKEN not in str(read_audit_log(small_namespace))


def test_access_check_fails_for_an_unsuppressed_route(small_namespace, start_server, monkeypatch):
    @declare_route("GET", "/leak", scope="aggregate", suppress=keep_unchanged)
    def get_leak(context):
        return context.client.forecast("0-0")

    monkeypatch.setattr("celltide.web.app.collect_routes", lambda: [*collect_routes(), get_leak])
    with httpx.Client(base_url=start_server(copy_with_tokens(small_namespace.settings))) as http:
        assert http.get("/v1/leak", headers=make_auth_headers(AGGREGATE_TOKEN)).json()["subscribers"] == 3
        for expected in ("denied", "withheld", "suppressed", "unchanged"):
            with pytest.raises((AssertionError, KeyError)):
                check_route(http, "GET", "/v1/leak", expected)


@pytest.mark.parametrize("path", ["/v1/undeclared", "/undeclared"])
def test_undeclared_route_is_denied(path):
    app = create_app(Client(Settings()), AccessPolicy(Settings()))
    app.get(path)(lambda: {"subscribers": 1})
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    response = asyncio.run(http.get(path))
    assert (response.status_code, response.json()["error"]) == (403, "undeclared_route")


def test_route_declaration_needs_a_scope_and_a_suppression_function():
    with pytest.raises(TypeError, match="'scope' and 'suppress'"):
        declare_route("GET", "/new")
    with pytest.raises(ValueError, match="needs a suppression function"):
        declare_route("GET", "/new", scope="aggregate", suppress=None)


def test_no_view_inherits_from_client():
    assert Client.__subclasses__() == []


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "celltide.example"])
def test_non_loopback_address_requires_tokens(host):
    with pytest.raises(CelltideError, match="needs tokens"):
        AccessPolicy(Settings(), host)
    assert AccessPolicy(copy_with_tokens(Settings()), host).authenticate(b"") is None


def test_weak_or_shared_tokens_and_a_public_host_without_tokens_are_rejected():
    with pytest.raises(CelltideError, match="16 characters"):
        AccessPolicy(Settings(aggregate_tokens="short"))
    with pytest.raises(CelltideError, match="twice"):
        AccessPolicy(Settings(aggregate_tokens=AGGREGATE_TOKEN, subscriber_tokens=AGGREGATE_TOKEN))
    with pytest.raises(CelltideError, match="needs tokens"):
        AccessPolicy(Settings(), allowed_hosts=["celltide.example"])


def test_cross_origin_requests_and_unknown_hosts_are_rejected(small_namespace, start_server):
    url = start_server(small_namespace.settings)
    with httpx.Client(base_url=url) as http:
        for headers, status in [
            ({}, 200),
            ({"Host": "localhost:8000"}, 200),
            ({"Host": "[::1]:8000"}, 200),
            ({"Origin": url, "Sec-Fetch-Site": "same-origin"}, 200),
            ({"Host": "elsewhere.example"}, 403),
            ({"Host": "localhost.elsewhere.example", "Origin": "http://localhost.elsewhere.example"}, 403),
            ({"Origin": "http://elsewhere.example"}, 403),
            ({"Origin": "http://127.0.0.1:1"}, 403),
            ({"Origin": "null"}, 403),
            ({"Sec-Fetch-Site": "cross-site"}, 403),
        ]:
            response = http.get("/v1/forecasts/3-3", headers=headers)
            assert response.status_code == status, headers
            assert "access-control-allow-origin" not in response.headers


def test_server_with_tokens_accepts_ip_addresses_and_allowed_hosts(small_namespace, start_server):
    url = (
        start_server(copy_with_tokens(small_namespace.settings), allowed_hosts=["Celltide.example"])
        + "/v1/zones"
    )
    for host, status in {"celltide.example": 200, "192.0.2.1:8000": 200, "elsewhere.example": 403}.items():
        assert (
            httpx.get(url, headers={"Host": host, **make_auth_headers(AGGREGATE_TOKEN)}).status_code == status
        )


def test_no_phone_number_appears_in_an_error_or_a_log(small_namespace, start_server, capfd):
    url = start_server(small_namespace.settings) + "/v1/subscribers/"
    responses = [
        httpx.get(url + PHONE_NUMBER),
        httpx.post(url + "profile", json={"number": PHONE_NUMBER}),
        httpx.post(url + "profile", json={"subscriber": PHONE_NUMBER + "0"}),
        httpx.post(url + "profile", json={"subscriber": PHONE_NUMBER * 1000}),
    ]
    assert [response.status_code for response in responses] == [404, 422, 404, 413]
    assert PHONE_NUMBER[3:] not in "".join([*(response.text for response in responses), *capfd.readouterr()])


def test_the_aggregate_scope_sees_sixteen_subscribers_and_not_fifteen(aggregate_http):
    assert aggregate_http.get("forecasts/3-4").json()["subscribers"] == 16
    assert aggregate_http.get("forecasts/3-2").json()["error"] == "withheld"
    subscriber_counts = {
        item["area"]: item["subscribers"] for item in aggregate_http.get("forecasts").json()["areas"]
    }
    assert subscriber_counts.keys() & SUBSCRIBER_COUNTS_BY_SQUARE.keys() == {"3-3", "3-4"}
    assert min(subscriber_counts.values()) == 16
    for minutes in (-60, 0, 60):
        slot = aggregate_http.get(f"activity?minutes={minutes}").json()
        for name in ("activity", "level", "subscribers"):
            disclosed = [
                area for area, value in zip(slot["areas"], slot[name], strict=True) if value is not None
            ]
            assert disclosed == list(subscriber_counts)
    history = aggregate_http.get("activity/3-2").json()
    assert {value for slot in history["slots"] for name, value in slot.items() if name != "time"} == {None}
    assert (history["chain"], history["withheld"]) == ([], len(history["slots"]))
    assert aggregate_http.get("activity/3-4").json()["withheld"] == 0


def test_zone_does_not_reveal_its_small_area_by_subtraction(small_namespace, aggregate_http):
    (zone,) = (
        item
        for item in Client(small_namespace.settings).zones()["features"]
        if "3-3" in item["properties"]["areas"]
    )
    assert "3-2" in zone["properties"]["areas"]
    assert aggregate_http.get(f"forecasts/{zone['id']}").json()["error"] == "withheld"
    assert aggregate_http.get(f"forecasts?area={zone['id']}").json()["areas"] == []
    disclosed = aggregate_http.get("zones").json()["features"]
    assert [(item["id"], item["properties"]["subscribers"]) for item in disclosed] == [(zone["id"], 29)]


def test_alerts_with_few_subscribers_are_suppressed(small_namespace, tmp_path, start_server):
    with closing(sqlite3.connect(small_namespace.settings.store)) as connection:
        connection.execute("VACUUM INTO ?", [str(tmp_path / "store.db")])
    namespace = create_namespace(tmp_path / "store.db", country="IT", namespace=small_namespace.name)
    surge = range(SLOT_COUNT, SLOT_COUNT + 3)
    ingest_records(namespace, make_calls(surge, {"3-3": 2, "3-4": 200, "3-2": 15}))
    ingest_records(
        namespace,
        [call | {"time": call["time"] + 4 * n} for call in make_calls(surge, {"0-0": 3}) for n in range(99)],
    )
    refresh_models(namespace)
    url = start_server(copy_with_tokens(namespace.settings)) + "/v1/alerts"
    full_answer, aggregate_answer = (
        {
            alert["area"]: alert["activity"]
            for alert in httpx.get(url, headers=make_auth_headers(token)).json()["alerts"]
        }
        for token in (SUBSCRIBER_TOKEN, AGGREGATE_TOKEN)
    )
    # Both surges run into the open slot, and are reported by its partial counts.
    assert [full_answer[area] for area in ("0-0", "3-3", "3-4")] == [252, 2, 140]
    assert {
        area: aggregate_answer[area] for area in aggregate_answer.keys() & SUBSCRIBER_COUNTS_BY_SQUARE.keys()
    } == {
        "3-3": None,
        "3-4": None,  # a partial count
    }


def test_grid_totals_are_exempt(tmp_path, start_server):
    namespace = create_namespace(tmp_path / "store.db")
    (tmp_path / "totals.csv").write_text("area,time,sms_in\n7,2025-01-01T10:00,1.5\n7,2025-01-01T10:10,2\n")
    ingest_files(namespace, [tmp_path / "totals.csv"])
    refresh_models(namespace)
    answer = httpx.get(
        start_server(copy_with_tokens(namespace.settings)) + "/v1/forecasts/7",
        headers=make_auth_headers(AGGREGATE_TOKEN),
    ).json()
    assert (answer["activity"], answer["subscribers"]) == (2, None)
