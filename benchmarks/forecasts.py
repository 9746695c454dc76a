"""Latency from a watermark advance until every area's next day is readable in Redis.

Run: python -m benchmarks.forecasts [--cells N ...] [--days N ...]

The model service runs as it does beside workers. Records are synthetic: texts in cells, three to a site,
under 100 by 100 squares. Every geography is published: the cells, their sites, the squares and the zones.
"""

import argparse
import secrets
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import polars as pl
import redis
import shapely

from celltide.layout import curves
from celltide.layout.clock import write_watermark
from celltide.layout.model_summaries import read_model_summaries
from celltide.namespace import Namespace
from celltide.records import SLOT_S
from celltide.settings import load_settings
from celltide.store import Transaction
from scripts.servers import PRODUCTION_REDIS_SETTINGS, Redis
from streams.runtime.ingest.pipeline import ingest_files
from streams.runtime.scheduler.service import run_model_service
from streams.storage import reference_tables

GRID_SIDE_LENGTH, DAILY_RECORDS_PER_CELL, SUBSCRIBERS_PER_CELL = 100, 15, 2
SQUARE_DEGREES = np.array([0.003, 0.0021])
GRID_ORIGIN = np.array([9.0, 45.35])
MIDNIGHT_S = 1_746_396_000  # 2025-05-05 in Rome
WATERMARK_ADVANCE_COUNT, TIMEOUT_S = 5, 1200


def populate_namespace(namespace: Namespace, directory: Path, cell_count: int, days: int) -> None:
    rng = np.random.default_rng(0)
    corners = GRID_ORIGIN + SQUARE_DEGREES * np.array(list(np.ndindex(GRID_SIDE_LENGTH, GRID_SIDE_LENGTH)))
    squares = shapely.to_wkb(shapely.box(*corners.T, *(corners + SQUARE_DEGREES).T))
    reference_tables.write_table(
        namespace,
        "grid",
        pl.DataFrame({"area": map(str, range(GRID_SIDE_LENGTH**2)), "geometry": squares.tolist()}),
    )
    sites = GRID_ORIGIN + SQUARE_DEGREES * GRID_SIDE_LENGTH * rng.random((cell_count // 3 + 1, 2))
    longitude, latitude = sites.repeat(3, axis=0)[:cell_count].T
    cells = pl.DataFrame({"cell": map(str, range(cell_count)), "latitude": latitude, "longitude": longitude})
    unbounded = pl.lit(None, pl.Date)
    reference_tables.write_table(
        namespace, "cells", cells.with_columns(valid_from=unbounded, valid_to=unbounded)
    )
    record_count = days * cell_count * DAILY_RECORDS_PER_CELL
    caller = rng.integers(cell_count * SUBSCRIBERS_PER_CELL, size=record_count)
    records = {
        # The history ends half an hour after a midnight, so one watermark advance also ends a day.
        "time": MIDNIGHT_S + rng.integers(days * 86_400 + 1800, size=record_count),
        "kind": "sms",
        "caller": caller.astype(str),
        "callee": (caller + 1).astype(str),
        "cell": (cell_count * rng.random(record_count) ** 2).astype(int).astype(str),
    }
    pl.DataFrame(records).write_parquet(directory / "records.parquet")
    ingest_files(namespace, [directory / "records.parquet"])


def time_watermark_advance(namespace: Namespace, watermark_s: int) -> float:
    """Set `namespace`'s watermark to `watermark_s`. Return the seconds until the curves, which are
    committed together, follow.
    """
    transaction = Transaction()
    write_watermark(namespace, transaction, watermark_s)
    started_at = time.perf_counter()
    namespace.store.commit(transaction)
    while (
        not (summary := curves.find_summary(namespace)) or summary["origin_slot"] < watermark_s // SLOT_S - 1
    ):
        if time.perf_counter() > started_at + TIMEOUT_S:
            raise SystemExit(f"The model service published nothing for {TIMEOUT_S} s.")
        time.sleep(0.005)
    return time.perf_counter() - started_at


def measure_forecast_latency(address: str, directory: Path, cell_count: int, days: int) -> None:
    settings = load_settings(
        store=address,
        namespace=f"cells{cell_count}-days{days}",
        key=secrets.token_hex(32),
        timezone="Europe/Rome",
        window_days=91,
    )
    namespace, stop_event = Namespace.open(settings, create=True), threading.Event()
    populate_namespace(namespace, directory, cell_count, days)
    server = redis.Redis.from_url(address)
    server.slowlog_reset()
    first_s = MIDNIGHT_S + days * 86_400 + 1800 - WATERMARK_ADVANCE_COUNT * SLOT_S
    transaction = Transaction()
    write_watermark(namespace, transaction, first_s)
    namespace.store.commit(transaction)
    service = threading.Thread(target=run_model_service, args=(Namespace.open(settings), stop_event))
    service.start()
    try:
        time_watermark_advance(namespace, first_s)
        cold_s = read_model_summaries(namespace)["activity"]["seconds"]
        delays = []
        for slot in range(1, WATERMARK_ADVANCE_COUNT + 1):
            _wait_until_idle()
            delays.append(time_watermark_advance(namespace, first_s + slot * SLOT_S))
    finally:
        stop_event.set()
        service.join()
    area_counts = curves.read_summary(namespace)["area_counts"]
    slowest = max(
        server.slowlog_get(-1), key=lambda entry: entry["duration"], default={"duration": 0, "command": b""}
    )
    print(
        f"{days} days, {area_counts['cell']:,} cells, {area_counts['grid']:,} squares: readable after"
        f" {statistics.median(delays):.2f} s (median), {max(delays):.2f} s (worst);"
        f" goal {1 if cell_count <= 10_000 else 5} s. Cold fit: {cold_s:.1f} s.\n"
        f"  Slowest command: {slowest['duration'] / 1000:.0f} ms {slowest['command'][:50]!r}; goal 50 ms."
        f" Redis memory: {server.info('memory')['used_memory'] / 1e6:,.0f} MB."
    )


def _wait_until_idle() -> None:
    """Live, slots are ten minutes apart, so the refit that follows one is over long before the next."""
    while True:
        before = time.process_time()
        time.sleep(0.4 + 0.1 * np.random.default_rng().random())
        if time.process_time() - before < 0.08:
            return


def main(cell_counts: list[int], day_counts: list[int]) -> None:
    for cell_count in cell_counts:
        for days in day_counts:
            with (
                tempfile.TemporaryDirectory() as name,
                Redis(Path(name), PRODUCTION_REDIS_SETTINGS) as server,
            ):
                measure_forecast_latency(server.address, Path(name), cell_count, days)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cells", type=int, nargs="+", default=[1000], help="the goals are for 1000 and 100000"
    )
    parser.add_argument("--days", type=int, nargs="+", default=[3, 90], help="the length of the history")
    options = parser.parse_args()
    main(options.cells, options.days)
