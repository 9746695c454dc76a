"""How soon yesterday's mobility tables are ready, and how fast a stored one is served, on real Redis.

The feed is `benchmarks.scale`'s random one: eight records a subscriber a day in 2,000 cells, three to a site.
One process runs every shard, for the geographies cell, site and grid. The tables are requested over
HTTP on loopback.
"""

import argparse
import secrets
import statistics
import tempfile
import threading
import time
from pathlib import Path

import httpx
import numpy as np

from benchmarks import scale
from benchmarks.peers import runner
from celltide import Client
from celltide.layout import job_errors
from celltide.layout.clock import write_watermark
from celltide.layout.leases import build_service_lease
from celltide.namespace import Namespace
from celltide.records import DAY_S
from celltide.settings import Settings
from celltide.store import Transaction
from celltide.web.access import AccessPolicy
from celltide.web.app import HttpServer, create_app
from scripts.servers import Redis
from streams.admin.load import load_table
from streams.jobs.mobility.job import ClosedDayJob
from streams.runtime.allocator import configure_allocators
from streams.runtime.scheduler.service import SYNC_INTERVAL_S
from streams.runtime.scheduler.shard_runner import ShardJobRunner

READY_GOAL_S, SERVED_GOAL_MS, REQUEST_COUNT, SMALL_BATCH_SIZE = 60, 100, 21, 350
CELLS_PER_SITE, SITES_PER_ROW, SITE_SPACING_DEGREES = 3, 26, 0.01


def load_cells(namespace: Namespace, directory: Path) -> None:
    """Load the feed's cells into `namespace` on a lattice of sites, through a file in `directory`."""
    lines = ["cell,latitude,longitude"]
    for cell in range(scale.CELL_COUNT):
        row, column = divmod(cell // CELLS_PER_SITE, SITES_PER_ROW)
        lines.append(f"{cell},{45 + row * SITE_SPACING_DEGREES},{9 + column * SITE_SPACING_DEGREES}")
    (directory / "cells.csv").write_text("\n".join(lines))
    load_table(namespace, "cells", [directory / "cells.csv"])


def run_job(namespace: Namespace, name: str) -> tuple[float, float]:
    """Run the shard job `name` of `namespace`, and return its wall and CPU seconds."""
    lease, transaction = build_service_lease(namespace), Transaction()
    lease.take_over(transaction)
    namespace.store.commit(transaction)
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    ShardJobRunner(namespace, name, is_live=False).run_steps(
        range(namespace.settings.shards), lease, secrets.token_hex(8)
    )
    if errors := job_errors.read_errors(namespace):
        raise RuntimeError(errors)
    return time.perf_counter() - wall_s, time.process_time() - cpu_s


def measure_request(http: httpx.Client, table: str, geography: str) -> tuple[float, int]:
    """Return the median milliseconds for `http` to get `table` in `geography`, and its row count."""
    durations_s = []
    for _ in range(REQUEST_COUNT):
        start_s = time.perf_counter()
        response = http.get(f"/v1/mobility/{table}", params={"geography": geography, "stored_only": True})
        durations_s.append(time.perf_counter() - start_s)
    return 1000 * statistics.median(durations_s), len(response.raise_for_status().json()["rows"])


def measure_server(settings: Settings) -> None:
    """Print how fast a server on the store of `settings` serves each stored table."""
    server = HttpServer(create_app(Client(settings), AccessPolicy(settings)), "127.0.0.1", 0)
    threading.Thread(target=server.run, daemon=True).start()
    with httpx.Client(base_url=server.url, timeout=60) as http:
        for table in ("presence", "trips"):
            for geography in ("grid", "cell"):
                duration_ms, row_count = measure_request(http, table, geography)
                print(
                    f"Stored {table} by {geography}, {row_count:,} rows: {duration_ms:.1f} ms;"
                    f" goal {SERVED_GOAL_MS} ms"
                )
    server.should_exit = True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subscribers", type=int, default=scale.SUBSCRIBER_COUNT)
    case, rng = scale.ScaleCase("mobility", parser.parse_args().subscribers, 90), np.random.default_rng(0)
    configure_allocators()
    with tempfile.TemporaryDirectory() as directory, Redis(Path(directory)) as redis:
        settings = Settings(store=redis.address, key=secrets.token_hex(32), timezone=runner.TIMEZONE.key)
        namespace, closing_s = Namespace.open(settings, create=True), scale.START_S + DAY_S
        load_cells(namespace, Path(directory))
        worker = scale.InProcessWorker(namespace, redis.process.pid)
        for batch in scale.generate_batches(case, range(1), rng):
            worker.process_batch(batch)
        worker.process_batch(scale.generate_batch(case, rng, SMALL_BATCH_SIZE, closing_s, closing_s + 1))
        write_watermark(namespace, transaction := Transaction(), closing_s)
        namespace.store.commit(transaction)
        wall_s, cpu_s = run_job(namespace, "mobility")
        # A service may wait out the job's interval before it plans, and again before it counts.
        scheduling_s = 2 * (ClosedDayJob.interval_s + SYNC_INTERVAL_S)
        print(
            f"Yesterday's tables for {case.subscriber_count:,} subscribers: {wall_s:.1f} s ({cpu_s:.1f} s of"
            f" CPU), plus up to {scheduling_s:.0f} s of scheduling; goal {READY_GOAL_S} s for a million"
        )
        run_job(namespace, "mobility_revisions")
        worker.process_batch(scale.generate_batch(case, rng, SMALL_BATCH_SIZE, closing_s, closing_s + 60))
        cpu_s = sum(run_job(namespace, name)[1] for name in ("mobility", "mobility_revisions"))
        print(f"Both jobs after {SMALL_BATCH_SIZE} records of the open day: {1000 * cpu_s:.0f} ms of CPU")
        worker.process_batch(scale.generate_batch(case, rng, 1, closing_s - 60, closing_s))
        cpu_s = run_job(namespace, "mobility_revisions")[1]
        print(f"Revising yesterday after one late record: {cpu_s:.1f} s of CPU")
        measure_server(settings)


if __name__ == "__main__":
    main()
