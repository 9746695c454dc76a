"""Queries on 10,000 areas in Redis: the client, HTTP at rest and beside a worker, the command, and the map.

The load comes from this process, over loopback, on the same cores as the server, the worker, Kafka and Redis.
"""

import argparse
import asyncio
import json
import os
import random
import secrets
import selectors
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import redis
from aiokafka import AIOKafkaProducer
from fastapi import Response
from playwright.sync_api import sync_playwright

from benchmarks.peers import runner
from benchmarks.topics import PARTITION_COUNT, fill_topic
from celltide import Client
from celltide.web.access import AccessPolicy
from celltide.web.app import HttpServer, create_app
from celltide.web.routing import RequestContext, declare_route
from scripts.servers import Kafka, Redis, find_free_ports
from streams.simulator import files, tables
from streams.simulator.city import City

SUBSCRIBER_COUNT = 100_000  # whose city has 100 squares a side
CONNECTION_COUNT, REQUESTS_PER_S, RECORDS_PER_S, TICKS_PER_S = 16, 500, 50_000, 10
FRAME_TIMING_SCRIPT = """() => { window.frames_ms = []; let last = performance.now();
    const tick = (now) => { frames_ms.push(now - last); last = now; requestAnimationFrame(tick); };
    requestAnimationFrame(tick); }"""


def run_server(port: int) -> None:
    """The product's server, with an endpoint that does nothing placed before all the others."""
    client = Client()
    app = create_app(client, AccessPolicy(client.reader.settings))

    @declare_route("GET", "/empty", scope="subscriber", suppress=None, read_cache=lambda _: Response())
    def get_empty(context: RequestContext) -> None:
        """Never runs: `read_cache` answers on the event loop."""

    app.router.routes.insert(0, get_empty)
    HttpServer(app, "127.0.0.1", port).run()


@contextmanager
def run_subprocess(command: list[object], environment: dict[str, str]) -> Iterator[psutil.Process]:
    with subprocess.Popen(list(map(str, command)), env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def measure_client(client: Client, address: str, areas: list[str]) -> None:
    cells = client.map(geography="cell")["areas"]
    run_hget = partial(
        redis.Redis.from_url(address).hget, client.reader.read_snapshot().namespace.build_key("forecasts")
    )
    read_day = partial(client.forecast, start="now", end="+1d")
    for title, query, max_ratio in (
        ("Client forecast", client.forecast, 1.5),
        ("Client forecast of a day's 144 slots, by default", read_day, 3),
        ("  of a cell, by its name alone", lambda _: read_day(random.choice(cells)), 3),
        ("  with its total and peak", partial(read_day, summarize=True), None),
    ):
        durations_s: dict[object, list[float]] = {run_hget: [], query: []}
        for _ in range(10_000 if max_ratio else 1000):
            for function, times in durations_s.items():
                area, started_at = random.choice(areas), time.perf_counter()
                function(area)
                times.append(time.perf_counter() - started_at)
        baseline, actual = (1e6 * np.median(times) for times in durations_s.values())
        label = f"{title} over a bare HGET ({actual:.0f} and {baseline:.0f} µs)"
        print(runner.format_target(label, actual / baseline, max_ratio, True) if max_ratio else label)


def build_request(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


def read_response(connection: socket.socket) -> None:
    head, _, body = connection.recv(65536).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200"), head + body
    remaining_bytes = int(head.partition(b"content-length: ")[2].partition(b"\r")[0]) - len(body)
    while remaining_bytes:
        remaining_bytes -= len(connection.recv(remaining_bytes))


def send_requests(port: int, server: psutil.Process, requests: list[bytes]) -> tuple[float, float]:
    """Send `requests` to `port`. Return requests per second of wall time, and of `server`'s CPU time."""
    started_at, cpu_s, pending_requests = time.perf_counter(), sum(server.cpu_times()[:2]), iter(requests)
    with selectors.DefaultSelector() as selector:
        for _ in range(CONNECTION_COUNT):
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(next(pending_requests))
            selector.register(connection, selectors.EVENT_READ, connection)
        while selector.get_map():
            for key, _ in selector.select():
                read_response(key.data)
                if next_request := next(pending_requests, None):
                    key.data.sendall(next_request)
                else:
                    selector.unregister(key.data).data.close()
    return len(requests) / (time.perf_counter() - started_at), len(requests) / (
        sum(server.cpu_times()[:2]) - cpu_s
    )


def measure_throughput(port: int, server: psutil.Process, forecasts: list[bytes]) -> None:
    rounds = [
        [
            send_requests(port, server, requests)
            for requests in ([build_request("/v1/empty")] * 10_000, forecasts)
        ]
        for _ in range(3)
    ]
    empty, actual = np.median(rounds, axis=0)
    print(
        runner.format_target(
            f"HTTP rate over an empty endpoint's ({actual[0]:,.0f} and {empty[0]:,.0f}/s)",
            actual[0] / empty[0],
            0.6,
        )
    )
    print(runner.format_target("  by the server's CPU time", actual[1] / empty[1], 0.6))


def measure_day_ranges(port: int, server: psutil.Process, areas: list[str]) -> None:
    requests = [build_request(f"/v1/forecasts/{area}?from=now&to=%2B1d") for area in areas[:2000]]
    print(f"HTTP day with total and peak: {1e6 / send_requests(port, server, requests)[1]:.0f} µs of CPU")


def measure_latencies_ms(port: int, forecasts: list[bytes], seconds: int) -> np.ndarray:
    """Return the latencies of `seconds` of `forecasts` requests to `port`, sent at a constant rate.

    Each is timed from when it was due, so that a stall counts for every request that it delays.
    """
    with socket.create_connection(("127.0.0.1", port)) as connection:
        started_at, finished_at, durations_s = time.perf_counter(), 0.0, []
        for index, request in enumerate(random.choices(forecasts, k=seconds * REQUESTS_PER_S)):
            due_at = started_at + index / REQUESTS_PER_S
            time.sleep(max(due_at - time.perf_counter(), 0))
            start = due_at if finished_at > due_at else time.perf_counter()  # excludes the sleep's overshoot
            connection.sendall(request)
            read_response(connection)
            finished_at = time.perf_counter()
            durations_s.append(finished_at - start)
    return 1000 * np.array(durations_s)


async def produce_records(broker_address: str, records: pl.DataFrame, ready: threading.Event) -> None:
    """Send `records` to `broker_address` at a constant rate, after setting `ready`.

    The batches are built beforehand, so that sending takes little CPU.
    """
    values = (
        records.with_columns(files.format_iso_times(records["time"])).write_ndjson().encode().splitlines()
    )
    batch_size = RECORDS_PER_S // TICKS_PER_S
    async with AIOKafkaProducer(
        bootstrap_servers=broker_address, max_batch_size=1 << 20, max_request_size=1 << 21
    ) as producer:
        batches = [producer.create_batch() for _ in range(len(values) // batch_size)]
        for index, value in enumerate(values[: batch_size * len(batches)]):
            assert batches[index // batch_size].append(key=None, value=value, timestamp=None)
        ready.set()
        started_at = time.monotonic()
        for tick, batch in enumerate(batches):
            await asyncio.sleep(started_at + tick / TICKS_PER_S - time.monotonic())
            await (await producer.send_batch(batch, "cdr", partition=tick % PARTITION_COUNT))


def measure_latency_under_load(
    port: int,
    forecasts: list[bytes],
    client: Client,
    feed: pl.DataFrame,
    environment: dict[str, str],
    seconds: int,
) -> None:
    def get_read_count() -> int:
        return client.status()["records"]["read"]

    def assign_current_times(records: pl.DataFrame) -> pl.DataFrame:
        now_ms = 1000 * (int(time.time()) + pl.int_range(pl.len()) // RECORDS_PER_S)
        return records.with_columns(time=now_ms.cast(pl.Datetime("ms", "UTC")))

    broker_address, previous_count, ready = environment["CELLTIDE_KAFKA"], get_read_count(), threading.Event()
    fill_topic(broker_address, "cdr", assign_current_times(feed.tail(1000)))
    with run_subprocess([runner.CLI_PATH, "worker", "--topic", "cdr"], environment) as worker:
        while get_read_count() < previous_count + 1000 and worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
        live_records = assign_current_times(
            feed.sample((seconds + seconds // 2 + 3) * RECORDS_PER_S, with_replacement=True, seed=0)
        )
        sender = threading.Thread(
            target=asyncio.run, args=[produce_records(broker_address, live_records, ready)]
        )
        sender.start()
        ready.wait()
        time.sleep(2)
        started_at, previous_count = time.monotonic(), get_read_count()
        latencies_ms = measure_latencies_ms(port, forecasts, seconds)
        rate = (get_read_count() - previous_count) / (time.monotonic() - started_at)
        baseline = np.percentile(measure_latencies_ms(port, [build_request("/v1/empty")], seconds // 2), 99)
        sender.join()
    median, p99_ms = np.percentile(latencies_ms, [50, 99])
    verdict = "met" if p99_ms < 10 else "MISSED"
    print(f"HTTP p99 beside a worker: {p99_ms:.1f} ms   goal: under 10 ms   {verdict}")
    print(f"  median {median:.1f} ms; the worker, with its models, read {rate:,.0f} records/s")
    print(f"  the empty endpoint's p99 under the same load: {baseline:.1f} ms")


def measure_command(environment: dict[str, str], area: str) -> None:
    runs = []
    for _ in range(7):
        started_at, cpu_s = time.perf_counter(), sum(os.times()[2:4])
        runner.run_cli(environment, "query", "forecast", area)
        runs.append((time.perf_counter() - started_at, sum(os.times()[2:4]) - cpu_s))
    wall_s, cpu_s = np.median(runs, axis=0)
    verdict = "met" if wall_s <= 0.4 else "MISSED"
    print(f"celltide query, whole process: {wall_s:.2f} s (CPU {cpu_s:.2f})   goal: 0.4 s   {verdict}")


def measure_map(port: int) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 860})
        page.goto(f"http://127.0.0.1:{port}")
        page.get_by_role("img", name="Likeliest level").wait_for()
        page.evaluate(FRAME_TIMING_SCRIPT)
        page.get_by_role("button", name="Play").click()
        page.wait_for_timeout(3000)
        page.get_by_role("button", name="Pause").click()
        playing = page.evaluate("frames_ms.splice(0)")
        page.mouse.move(600, 400)
        page.mouse.wheel(0, -150)
        page.mouse.down()
        page.mouse.move(750, 520, steps=100)
        for name, frames in (("playing", playing), ("dragged", page.evaluate("frames_ms"))):
            rate, slow_ms = 1000 / np.mean(frames), np.percentile(frames, 95)
            print(f"Map {name}, with no GPU: {rate:.0f} frames/s; 95% of frames within {slow_ms:.0f} ms")


def ingest_simulated_city(directory: Path, environment: dict[str, str]) -> pl.DataFrame:
    """Ingest the past day of a simulated city from files in `directory`, and return its records."""
    city, now = City(SUBSCRIBER_COUNT), datetime.now(UTC)
    feed = city.records(now - timedelta(days=1, hours=1), now - timedelta(minutes=10))
    files.write_records(iter([feed]), directory / "cdr.parquet")
    tables.build_cells(city).write_csv(directory / "cells.csv")
    (directory / "grid.geojson").write_text(json.dumps(tables.build_grid(city)))
    runner.run_cli(environment, "load", "cells", directory / "cells.csv")
    runner.run_cli(environment, "load", "grid", directory / "grid.geojson")
    runner.run_cli(environment, "ingest", directory / "cdr.parquet")
    return feed


def main(seconds: int) -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        Redis(Path(name)) as store,
        Kafka(Path(name, "kafka")) as kafka,
    ):
        store_settings = {"store": store.address, "key": secrets.token_hex(32)}
        environment, (port,) = (
            runner.build_cli_environment(kafka=kafka.address, **store_settings),
            find_free_ports(1),
        )
        with run_subprocess(
            [sys.executable, "-m", "benchmarks.queries", "--serve", port], environment
        ) as server:
            feed, client = ingest_simulated_city(Path(name), environment), Client(**store_settings)
            areas = client.activity()["areas"]
            forecasts = [build_request(f"/v1/forecasts/{area}") for area in random.sample(areas, len(areas))]
            print(f"{len(areas):,} areas of {SUBSCRIBER_COUNT:,} simulated subscribers")
            measure_client(client, store.address, areas)
            measure_throughput(port, server, forecasts)
            measure_day_ranges(port, server, areas)
            measure_command(environment, areas[0])
            measure_map(port)
            measure_latency_under_load(port, forecasts, client, feed, environment, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=10, help="how long to time requests beside the worker")
    parser.add_argument("--serve", type=int, metavar="PORT", help=argparse.SUPPRESS)
    options = parser.parse_args()
    run_server(options.serve) if options.serve else main(options.seconds)
