"""Every command, HTTP endpoint and DataFrame function, on a simulated city and on one ten times its size.

A command is a process of its own, so its start-up counts. An endpoint is called once, so no cache
helps it. All are wall times, with Redis as the store.
"""

import argparse
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path

import httpx
import polars as pl

import celltide
from celltide.settings import Settings
from scripts.servers import Redis
from scripts.workers import CLI_COMMAND, build_environment, run_cli
from streams.jobs.registry import EXPORTS

SIZE_FACTOR, SEED = 10, 7
Calls = Iterator[tuple[str, Callable[[], object]]]


def iter_commands(subscriber_count: int, day_count: int) -> Iterator[str]:
    yield f"simulate . --subscribers {subscriber_count} --days {day_count} --seed {SEED} --dirty"
    cells = pl.read_csv("cells.csv").with_columns(capacity_events=30)
    cells.write_csv("cells.csv")
    number, cell = pl.read_csv("customers.csv")["subscriber"][0], cells["cell"][0]
    yield from ("inspect cdr.csv", "ingest cdr.csv --no-models")
    yield from (f"load {table} {table}.csv" for table in ("cells", "customers", "labels", "survey"))
    yield from ("load geography grid.geojson --name districts", "refresh --cold", "refresh", "status")
    yield from (f"query {name} {cell}" for name in ("forecast", "nowcast", "track-record"))
    yield from (f"query forecast {cell} --from now --to +7d", "query congestion --from +18h --to +20h")
    yield from (f"query subscriber {number}", f"query friends {number}", "query zones", "query alerts")
    yield "query segment --gender female"
    yield from (f"export {table} -o table.parquet" for table in EXPORTS if table != "metric_by_area")
    yield from (f"evaluate {model}" for model in ("forecast", "demographics", "friends", "routines"))
    yield from ("report -o report.html", "deadletters list", "backup city.backup")
    yield from ("restore city.backup --namespace restored --no-models", "namespaces drop restored")
    yield from ("namespaces copy default trial --shards 4 --no-models", "namespaces list")
    yield from ("namespaces drop trial", f"forget {int(pl.read_csv('customers.csv')['subscriber'][1])}")
    yield "refresh --namespace default"  # after the erasure


def iter_endpoint_calls(settings: Settings) -> Calls:
    cell, number = pl.read_csv("cells.csv")["cell"][0], str(pl.read_csv("customers.csv")["subscriber"][0])
    command, environment = [*CLI_COMMAND, "serve", "--port", "0"], build_environment(settings)
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.findall(r"http://[\d.:]+", server.stderr.readline())[0]
            with httpx.Client(base_url=f"{url}/v1/", timeout=600, trust_env=False) as client:
                area = client.get("areas").json()["features"][0]["properties"]["area"]
                paths = f"""status areas zones alerts geographies map activity activity/{area} forecasts
                    forecasts/{area} forecasts/{cell}?from=now&to=%2B1d forecasts?from=now&to=%2B1h
                    nowcasts/{cell} track-record/{cell} congestion?from=%2B18h&to=%2B20h population/residents
                    population/flows mobility/presence mobility/trips mobility/trips?period=week"""
                for path in paths.split():
                    name = path.replace(f"/{cell}", "/CELL").replace(f"/{area}", "/AREA")
                    yield f"GET {name}", lambda path=path: client.get(path).raise_for_status()
                for path in (
                    "subscribers/profile",
                    "subscribers/friends",
                    "segments/count",
                    "segments/members",
                ):
                    body = {"subscriber": number} if "subscribers" in path else {"gender": "female"}
                    post = partial(client.post, path, json=body)
                    yield f"POST {path}", lambda post=post: post().raise_for_status()
        finally:
            server.terminate()


def iter_function_calls(settings: Settings) -> Calls:
    keywords = settings.model_dump(exclude_unset=True) | {"namespace": "frames"}
    records = pl.read_csv("cdr.csv", infer_schema=False, truncate_ragged_lines=True)
    yield "ingest_records", partial(celltide.ingest_records, records, **keywords)
    yield "load_table", partial(celltide.load_table, "cells", pl.read_csv("cells.csv"), **keywords)
    yield "refresh_models", partial(celltide.refresh_models, **keywords)
    yield "export_table", partial(celltide.export_table, "features", **keywords)


def measure_city(subscriber_count: int, day_count: int) -> dict[str, float]:
    """Return the seconds that each call takes, by name, for a city of `subscriber_count` and `day_count`."""
    durations_s = {}
    with tempfile.TemporaryDirectory() as name, chdir(name), Redis(Path(name, "redis")) as redis:
        settings = Settings(store=redis.address, key="ab" * 32, timezone="Europe/Rome")
        commands = (
            (
                re.sub(r" (C\d+|\d{9,}|--subscribers.*|-o .*)", "", command),
                partial(run_cli, settings, *command.split()),
            )
            for command in iter_commands(subscriber_count, day_count)
        )
        for calls in (commands, iter_endpoint_calls(settings), iter_function_calls(settings)):
            for label, call in calls:
                started_at = time.perf_counter()
                call()
                durations_s[label] = time.perf_counter() - started_at
    return durations_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subscribers", type=int, default=30_000, help="of the larger city")
    parser.add_argument("--days", type=int, default=14)
    options = parser.parse_args()
    sizes = options.subscribers // SIZE_FACTOR, options.subscribers
    small, large = (measure_city(size, options.days) for size in sizes)
    print(f"Seconds, for {options.days} days and subscribers:{sizes[0]:>22,}{sizes[1]:>9,}{'ratio':>8}")
    for label, duration_s in large.items():
        print(f"{label:<54}{small[label]:>9.3f}{duration_s:>9.3f}{duration_s / small[label]:>8.1f}")


if __name__ == "__main__":
    main()
