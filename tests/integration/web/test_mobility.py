import httpx

from celltide import Client
from celltide.web.routes import collect_routes
from tests.support.small_namespace import (
    AGGREGATE_TOKEN,
    SUBSCRIBER_TOKEN,
    copy_with_tokens,
    make_auth_headers,
)


def test_the_aggregate_scope_reads_only_stored_tables(small_namespace, start_server):
    url = start_server(copy_with_tokens(small_namespace.settings)) + "/v1/mobility/presence"

    def get_presence(token, **parameters):
        return httpx.get(
            url,
            params={"from": "2025-03-26", "to": "2025-03-27"} | parameters,
            headers=make_auth_headers(token),
        )

    answer, period = get_presence(AGGREGATE_TOKEN).json(), "2025-03-26T00:00:00+01:00"
    assert answer["periods"] == [{"period": period, "total": 74, "complete": True, "stored": True}]
    assert answer["rows"] == [
        {"period": period, "area": area, "subscribers": count} for area, count in [("3-3", 40), ("3-4", 16)]
    ]
    for option in ({"hours": "9-17"}, {"weighted": True}, {"period": "all"}, {"home_rule": "commonest"}):
        assert get_presence(AGGREGATE_TOKEN, **option).json()["error"] == "withheld"
    assert get_presence(AGGREGATE_TOKEN, to="2025-03-26T12:00").json()["periods"] == []
    assert get_presence(SUBSCRIBER_TOKEN, hours="9-17").json()["rows"] == answer["rows"]
    assert get_presence(SUBSCRIBER_TOKEN, threshold=3).status_code == 400

    url = url.replace("presence", "metric_by_area")
    assert get_presence(AGGREGATE_TOKEN, metric="number_of_antennas").json()["error"] == "withheld"
    rows = get_presence(SUBSCRIBER_TOKEN, metric="number_of_antennas").json()["rows"]
    assert rows == [row | {"value": 1.0} for row in answer["rows"]]
    assert "docs/indicators.md" in get_presence(SUBSCRIBER_TOKEN, metric="antennas").json()["message"]


def test_a_frame_has_typed_periods_and_named_origins(small_namespace):
    frame = Client(small_namespace.settings).tables.mobility("consecutive_trips", end="2025-03-26")
    assert frame.select("origin", "destination", "subscribers").rows() == [
        ("3-3", "3-3", 40),
        ("3-4", "3-4", 16),
    ]
    assert frame["period"][0].isoformat() == "2025-03-25T00:00:00+01:00"


def test_every_route_rejects_an_unknown_query_parameter(small_namespace, start_server):
    with httpx.Client(base_url=start_server(small_namespace.settings)) as http:
        for route in collect_routes():
            path = route.path_format.format_map(dict.fromkeys(route.param_convertors, "1"))
            (method,) = route.methods
            response = http.request(method, path, params={"date": "2025-03-26"})
            assert response.status_code == 422, path
            assert "Unknown query parameter 'date'" in response.json()["message"], path


def test_a_zone_does_not_reveal_its_withheld_square(small_namespace):
    client = Client(small_namespace.settings)
    zones = [feature["properties"]["areas"] for feature in client.zones()["features"]]
    assert [sorted(areas) for areas in zones if "3-3" in areas] == [["3-2", "3-3", "3-4"]]
    answer = client.mobility("presence", geography="zone", end="2025-03-26")
    assert (answer["rows"], [period["stored"] for period in answer["periods"]]) == ([], [False])
