"""The dashboard in Chromium, on stores that do not change. `test_dashboard_live.py` has those that do."""

import re
from datetime import datetime, timedelta
from itertools import combinations

import pytest
from playwright.sync_api import expect

from celltide.layout import activity
from celltide.layout import alerts as alert_layout
from tests.support.small_namespace import AGGREGATE_TOKEN, copy_with_tokens, make_phone_number

expect.set_options(timeout=30_000)
LAPTOP, PHONE = {"width": 1366, "height": 650}, {"width": 390, "height": 800}


@pytest.fixture
def url(demo_pipeline, start_server):
    return start_server(demo_pipeline.client, demo_pipeline.find_example_numbers(1))


def get_heading(page, name):
    return page.get_by_role("heading", name=name, exact=True)


def search_area(page, name):
    page.get_by_label("Find an area").fill(name)
    page.keyboard.press("Enter")


def format_number(value):
    return f"{round(value, 2):.3g}"


def test_map_panel_tooltip_and_url_follow_the_view(page, url, demo_pipeline, subtests):
    client, lead = demo_pipeline.client, page.locator(".lead")
    times = client.geographies()
    page.set_viewport_size(LAPTOP)
    page.goto(url)

    with subtests.test("context layers, with no overlapping labels"):
        for selector in ("path.outline", "path.border", "path.zone.activity", "path.flow", ".zone-name"):
            expect(page.locator(f".heatmap {selector}").first).to_be_attached()
        expect(page.locator(".border-name", has_text="Old Town")).to_be_visible()
        boxes = page.locator(".heatmap .name").evaluate_all("all => all.map(e => e.getBoundingClientRect())")
        for a, b in combinations(boxes, 2):
            assert any(
                min(a[end], b[end]) <= max(a[start], b[start])
                for start, end in (("left", "right"), ("top", "bottom"))
            )

    with subtests.test("tooltip and panel at each end of the slider"):
        box = page.locator("canvas").bounding_box()
        side = 0.96 * min(box["width"], box["height"])
        page.mouse.click(box["x"] + box["width"] / 2 + side / 32, box["y"] + box["height"] / 2 - side / 32)
        expect(get_heading(page, "Area 137")).to_be_visible()  # north-east of the centre of 16 by 16
        last_slot = datetime.fromisoformat(times["end"]) - timedelta(minutes=10)
        for key, time, basis in (("Home", times["start"], "measured"), ("End", last_slot, "expected")):
            page.get_by_role("slider").press(key)
            values = client.map(time)
            text = f"{format_number(values['value'][values['areas'].index('137')])} {basis}"
            expect(page.locator(".tooltip")).to_contain_text(text)
            expect(lead).to_contain_text(f"{values['time'][11:16]}: {text}")
        expect(page.locator("tr[aria-current] td").nth(2)).to_have_text(text.split()[0])
        page.wait_for_function("() => document.querySelector('.plot').data?.[1].x.length === 145")
        expect(page.locator(".plot .js-fill")).to_have_count(1)

    with subtests.test("keyboard"):
        page.get_by_role("application").focus()
        for key, area in (("ArrowRight", 138), ("ArrowUp", 154), ("+", 154), ("ArrowLeft", 153)):
            page.keyboard.press(key)
            expect(get_heading(page, f"Area {area}")).to_be_visible()

    with subtests.test("search, reload and Back"):
        search_area(page, "c1003")
        expect(get_heading(page, "Cell C1003")).to_be_visible()
        search_area(page, "OLD TOWN")
        page.get_by_label("Metric").select_option("bytes")
        page.get_by_label("Flows").uncheck()
        expect(lead).to_contain_text("MB expected")
        expect(page).to_have_url(re.compile(r"time=.*metric=bytes&geography=district&area=Old\+Town&view="))
        text, outline = lead.inner_text(), page.locator(".heatmap .scale-label").text_content()
        page.reload()
        expect(lead).to_have_text(text)
        expect(page.locator(".heatmap .scale-label")).to_have_text(outline)
        expect(page.locator(".heatmap path.flow")).to_have_count(0)
        for _ in range(3):
            page.go_back()
        expect(get_heading(page, "Cell C1003")).to_be_visible()
        expect(page.get_by_label("Metric")).to_have_value("activity")
        search_area(page, "nowhere")
        expect(page.get_by_text("No area has this name")).to_be_visible()


def test_alerts_have_their_start_count_state_and_markers(page, url, demo_pipeline, monkeypatch):
    origin = int(demo_pipeline.now.timestamp()) // 600 - 1

    def make_alert(kind, area, first_slot, last_slot):
        since, time = (activity.format_slot_time(demo_pipeline.namespace, s) for s in (first_slot, last_slot))
        alert = {"kind": kind, "area": area, "first_slot": first_slot, "last_slot": last_slot, "time": time}
        return alert_layout._fill_alert_defaults(
            demo_pipeline.namespace, alert | {"since": since, "active": last_slot == origin}
        )

    alerts = [make_alert("outage", "137", origin - 5, origin)]
    alerts += [make_alert("surge", str(area), origin - 7, origin - 6) for area in range(1, 7)]
    monkeypatch.setattr(alert_layout, "read_alerts", lambda _: alerts)
    page.route("**/v1/alerts", lambda route: route.abort())
    page.goto(url + "/#map?area=137")
    expect(page.locator(".alert-list")).to_contain_text("Alerts could not be loaded")
    page.unroute("**/v1/alerts")

    expect(get_heading(page, "7 alerts, 1 active")).to_be_visible()
    buttons, description = page.locator(".alert-list button"), "Outage in 137Active since Tue 13, 09:00"
    expect(buttons).to_have_count(7)
    expect(page.locator(".panel .alert")).to_have_text(description)
    expect(buttons.last).to_contain_text("Ended: Tue 13, 08:40 to Tue 13, 09:00")
    for viewport in (LAPTOP, PHONE):
        page.set_viewport_size(viewport)
        expect(buttons.first).to_have_text(description)
        expect(buttons.first).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    markers = page.locator(".heatmap .marker")
    expect(markers).to_have_class(["marker outage"])
    outage_path = markers.get_attribute("d")
    buttons.last.click()
    expect(markers).to_have_class(["marker surge"] * 6)
    assert markers.first.get_attribute("d") != outage_path
    page.get_by_role("slider").press("End")
    expect(markers).to_have_count(0)


def test_congestion_and_mobility_show_the_apis_figures(page, url, demo_pipeline):
    client = demo_pipeline.client
    page.goto(url + "/#congestion")
    expect(page.get_by_label("From")).to_have_value("2025-05-13T10:00")
    page.get_by_label("To", exact=True).fill("2025-05-13T20:00")
    page.get_by_role("button", name="Show").click()
    expect(page.get_by_text("10:00 to Tue 13, 20:00")).to_be_visible()
    cell = client.congestion("now", "2025-05-13T20:00")["cells"][0]
    expect(page.locator("tbody tr").first).to_contain_text(
        f"{cell['area']}{int(100 * cell['p_over_capacity'] + 0.5)}%"
    )
    page.get_by_role("link", name=cell["area"]).click()
    expect(page.locator(".lead")).to_contain_text(re.compile(f"{cell['time'][11:16]}: .* over capacity"))

    page.goto(url + "/#mobility")
    page.get_by_label("Day", exact=True).select_option("2025-05-08")
    options = {"start": "2025-05-08", "end": "2025-05-09", "geography": "district"}
    total = client.mobility("presence", **options)["periods"][0]["total"]
    expect(page.locator(".lead")).to_contain_text(f"8 May: {total:,} subscribers present")
    trips = [
        row for row in client.mobility("trips", **options)["rows"] if row["origin"] != row["destination"]
    ]
    largest_count = max(row["subscribers"] for row in trips)
    expect(page.locator("tbody tr").first.locator("td").last).to_have_text(f"{largest_count:,}")
    expect(page.locator(".heatmap path.flow")).to_have_count(min(len(trips), 30))
    expect(page.locator(".plot .bars .point")).to_have_count(4)


def test_subscriber_page_navigates_by_pseudonym_and_keeps_numbers_out_of_urls(page, url, demo_pipeline):
    requested_urls, (phone_number,) = [], demo_pipeline.find_example_numbers(1)
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("framenavigated", lambda frame: requested_urls.append(frame.url))
    profile, identity = demo_pipeline.client.subscriber(phone_number), page.locator(".stat").first
    contacts = [friend["contact"] for friend in demo_pipeline.client.friends(phone_number)["friends"]]
    page.goto(url + "/#subscriber")
    page.get_by_role("button", name=phone_number).click()
    expect(page.locator(".headline").first).to_contain_text(profile["demographics"]["age_group"])
    expect(page.get_by_role("img", name="Chance of being at home")).to_be_visible()
    page.locator("tr.contact").first.locator("td").last.click()
    expect(identity).to_contain_text(contacts[0])
    page.go_back()
    expect(identity).to_contain_text(profile["subscriber"])
    page.get_by_label("Number or pseudonym").fill(contacts[1][:8])
    page.keyboard.press("Enter")
    expect(identity).to_contain_text(contacts[1])
    expect(page).to_have_url(f"{url}/#subscriber?pseudonym={contacts[1]}")
    assert phone_number not in str(requested_urls)


def test_token_prompt_rejection_scope_and_sign_out(page, start_server, small_namespace):
    page.goto(start_server(copy_with_tokens(small_namespace.settings)))
    token, pending_routes = page.get_by_label("Token", exact=True), []
    token.fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("The server rejected that token")).to_be_visible()

    # A 401 that arrives after the token has changed must not prompt again.
    token.fill(AGGREGATE_TOKEN)
    page.route("**/v1/status", lambda route: pending_routes.append(route), times=1)
    while not pending_routes:
        page.wait_for_timeout(50)
    page.keyboard.press("Enter")
    pending_routes[0].continue_()
    expect(page.get_by_text("Grey areas rest on too few subscribers")).to_be_visible()
    expect(token).to_be_hidden()

    expect(page.locator("#session")).to_contain_text("Aggregates only")
    expect(page.locator(".alert-list")).to_contain_text("Later ones are unknown")
    page.get_by_role("link", name="Subscriber").click()
    page.get_by_label("Number or pseudonym").fill(make_phone_number("3-3", 1))
    page.keyboard.press("Enter")
    expect(page.get_by_text("Not allowed with this token")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(token).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_tiles_come_from_the_configured_server(page, start_server, small_namespace):
    tile_server = start_server(small_namespace.settings)  # another origin, whose icon serves as every tile
    settings = {"tile_url": tile_server + "/static/icon.svg?{z}/{x}/{y}", "tile_attribution": "<i>Ours</i>"}
    page.goto(start_server(small_namespace.settings.model_copy(update=settings)) + "/#map?view=14,45.01,9.01")
    expect(page.locator(".attribution")).to_have_text("<i>Ours</i>")
    # In Web Mercator at zoom 14, that position is at x = 8602.06 and y = 5893.09.
    tile = page.locator('.tiles img[src$="?14/8602/5893"]')
    expect(tile).to_have_js_property("complete", True)
    assert tile.evaluate("image => image.naturalWidth") > 0
    box, canvas = tile.bounding_box(), page.locator("canvas").bounding_box()
    assert canvas["x"] + canvas["width"] / 2 - box["x"] == pytest.approx(0.06 * 256, abs=4)
    assert canvas["y"] + canvas["height"] / 2 - box["y"] == pytest.approx(0.09 * 256, abs=4)
