import json
import os
import re
import subprocess
import sys

import httpx

from streams.jobs.report import build_report
from streams.simulator import tables

CLI_COMMAND = [sys.executable, "-m", "streams.cli"]


def run_cli(namespace, *arguments, expected_status=0):
    environment = os.environ | {"CELLTIDE_STORE": namespace.settings.store}
    result = subprocess.run([*CLI_COMMAND, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == expected_status, result.stderr
    return result.stderr if expected_status else result.stdout


def test_query_prints_tables_and_clear_errors(demo_pipeline):
    (phone_number,) = demo_pipeline.find_example_numbers(1)
    profile, contacts = (
        demo_pipeline.client.subscriber(phone_number),
        demo_pipeline.client.friends(phone_number, reveal=True)["friends"],
    )
    forecast = run_cli(demo_pipeline.namespace, "query", "forecast", "18")
    assert len(re.findall(r" (min|h)  \w{3} \d\d:\d\d  (low|medium|high)", forecast)) == 9
    assert "Stale: The newest record" in forecast
    assert profile["routine"]["work"] in run_cli(demo_pipeline.namespace, "query", "subscriber", phone_number)
    assert contacts[0]["contact"] in run_cli(
        demo_pipeline.namespace, "query", "friends", phone_number, "--reveal"
    )
    assert demo_pipeline.client.zones()["features"][0]["id"] in run_cli(
        demo_pipeline.namespace, "query", "zones"
    )
    assert "no area 'nowhere'" in run_cli(
        demo_pipeline.namespace, "query", "forecast", "nowhere", expected_status=1
    )
    assert "needs tokens" in run_cli(demo_pipeline.namespace, "serve", "--host", "0.0.0.0", expected_status=1)


def test_serve_and_query_give_the_same_forecast(demo_pipeline):
    command = [*CLI_COMMAND, "serve", "--port", "0", "--store", demo_pipeline.namespace.settings.store]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url, port = re.search(r"(http://127.0.0.1:(\d+))", server.stderr.readline()).groups()
            served_forecast = httpx.get(f"{url}/v1/forecasts/18", timeout=60).json()
            assert "Cannot listen" in run_cli(
                demo_pipeline.namespace, "serve", "--port", port, expected_status=1
            )
        finally:
            server.terminate()
    assert served_forecast == json.loads(
        run_cli(demo_pipeline.namespace, "query", "forecast", "18", "--json")
    )


def test_demo_prints_results_advances_and_removes_its_files(tmp_path):
    environment = {
        "TMPDIR": str(tmp_path),
        "CELLTIDE_STORE": str(tmp_path / "mine.db"),
        "CELLTIDE_KEY": "not a key",
    }
    command = [*CLI_COMMAND, "demo", "--serve", "--port", "0", "--subscribers", "500"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, cwd=tmp_path, **pipes) as demo:
        try:
            url = next(match[0] for line in demo.stderr if (match := re.search(r"http://[\d.]+:\d+", line)))
            origins = set()
            with httpx.stream("GET", f"{url}/v1/stream", timeout=60) as stream:
                for line in stream.iter_lines():
                    origins.update(re.findall(r'"origin":"(.*?)"', line))
                    if len(origins) == 2:
                        break
            status = httpx.get(f"{url}/v1/status").json()
        finally:
            demo.terminate()
        output, errors = demo.communicate()
    assert (demo.returncode, errors, len(origins), status["stale"]) == (0, "", 2, False)
    assert all(text in output for text in ("80% interval", "zone-", "Age group", "closest contacts"))
    assert list(tmp_path.iterdir()) == []


def test_report_has_every_section_no_identifier_and_no_external_resource(demo_pipeline, page, tmp_path):
    run_cli(demo_pipeline.namespace, "report", "-o", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("section").count() == 6
    for section in page.locator("section").all():
        assert section.locator("figure").count() > 0
    endings = [sentence[-1:] for sentence in page.locator("figcaption p").all_text_contents()]
    assert endings == ["."] * page.locator("figure").count()
    html, phone_numbers = page.content(), tables.build_customers(demo_pipeline.city)["subscriber"]
    assert not re.search(r"<script|https?://", html)
    assert page.locator("h2").first.inner_text() == "Main findings"
    assert page.locator("#findings ul").count() == page.locator("section").count()
    citations = page.locator(".citation").all_inner_texts()
    for citation, title_word in zip(citations, ("DAZIO", "Demographic", "Ties", "Ownership"), strict=True):
        assert title_word in citation
    assert re.findall(r"\bnan\b|\brdif\b|\w+_\w+", page.locator("main").text_content()) == []
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert not any(
        phone_number in html
        or f"{demo_pipeline.namespace.secret.compute_pseudonym(phone_number):016x}" in html
        for phone_number in phone_numbers
    )


def test_a_report_says_which_inputs_to_load(small_namespace):
    html = build_report(small_namespace)
    assert "celltide load labels" in html
    assert "celltide load ratings" in html
