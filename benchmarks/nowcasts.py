"""From producing a record to seeing it in a nowcast, at half the top rate, with every model on.

The worker first reads a simulated city's last days. The live feed is the city's next records, restamped with
the time at which they are sent. Each chunk ends with a text in a cell that nobody else uses, and a
client polls that cell's nowcast. A delay counts from when the chunk is due, even if sending lags.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.workers import SECRET_KEY, WorkerDeployment, measure_backlog_costs, start_deployment
from celltide import Client
from celltide.namespace import Namespace
from celltide.records import SLOT_S
from celltide.settings import Settings
from scripts.servers import Kafka
from scripts.workers import run_cli, wait_until
from streams.admin.produce import encode_files
from streams.kafka.record_batches import MessageBuffer
from streams.runtime.scheduler.service import request_live_refresh
from streams.simulator.city import TIMEZONE, City
from streams.simulator.tables import build_cells

PROBE_CELL, CHUNKS_PER_S, HISTORY_DAYS, GOAL_S = "probe", 20, 2, 5
PREPARATION_S, TIMEOUT_S = 15, 30


def encode_records(records: pl.DataFrame, directory: Path) -> MessageBuffer:
    records.write_parquet(path := directory / "cdr.parquet")
    return MessageBuffer.concat([values for values, _ in encode_files(Settings(timezone=TIMEZONE), [path])])


def build_live_feed(records: pl.DataFrame, chunk_size: int, start_s: int) -> pl.DataFrame:
    """Restamp `records`, from `start_s` on, and make the last of each `chunk_size` a probe."""
    index = pl.int_range(pl.len())
    is_probe = index % chunk_size == chunk_size - 1
    probe = {
        "kind": pl.lit("sms"),
        "cell": pl.lit(PROBE_CELL),
        "callee": pl.lit("probed"),
        "id": pl.format("probe{}", index),
    }
    return records.with_columns(
        *(pl.when(is_probe).then(value).otherwise(name).alias(name) for name, value in probe.items()),
        time=start_s + index // (chunk_size * CHUNKS_PER_S),
    )


def measure_delays(deployment: WorkerDeployment, chunks: list[MessageBuffer], start_s: int) -> np.ndarray:
    """Send `chunks` to `deployment` from `start_s` on, and return each probe's delay in seconds."""
    due_times_s, seen_times_s = start_s + np.arange(len(chunks)) / CHUNKS_PER_S, []

    def send_chunks() -> None:
        for chunk, due_s in zip(chunks, due_times_s, strict=True):
            time.sleep(max(due_s - time.time(), 0))
            deployment.send_messages(chunk)

    client = Client(store=deployment.redis.address, key=SECRET_KEY, namespace=deployment.topic)
    with ThreadPoolExecutor(1) as pool:
        sender = pool.submit(send_chunks)
        while len(seen_times_s) < len(chunks):
            if time.time() > due_times_s[-1] + TIMEOUT_S:
                raise RuntimeError(f"Only {len(seen_times_s)} of {len(chunks)} probes became visible.")
            slots = client.nowcast(PROBE_CELL, geography="cell")["slots"]
            seen_count = round(sum(slot["observed"] for slot in slots))
            seen_times_s += [time.time()] * (seen_count - len(seen_times_s))
            time.sleep(0.05)
        sender.result()
    return np.array(seen_times_s) - due_times_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subscribers", type=int, default=100_000)
    parser.add_argument("--seconds", type=int, default=20, help="the duration of the live feed")
    options = parser.parse_args()
    city, now = City(options.subscribers), datetime.now(UTC)
    with tempfile.TemporaryDirectory() as name, Kafka(Path(name, "kafka")) as kafka:
        directory, records = Path(name), city.records(now - timedelta(HISTORY_DAYS), now)
        probe = records.head(1).with_columns(cell=pl.lit(PROBE_CELL), id=None)
        history = encode_records(pl.concat([probe, records], how="vertical_relaxed"), directory)
        rate = 0.5e6 / measure_backlog_costs(kafka.address, directory, 1, history)[1][1]
        chunk_size, chunk_count = int(rate / CHUNKS_PER_S), options.seconds * CHUNKS_PER_S
        day_count = 1 + HISTORY_DAYS * chunk_size * chunk_count // len(records)
        records = city.records(now, now + timedelta(day_count + 1)).head(chunk_size * chunk_count)
        with start_deployment(kafka.address, directory, 1) as deployment:
            cells = build_cells(city)
            pl.concat([cells, cells.head(1).with_columns(cell=pl.lit(PROBE_CELL))]).write_csv(
                directory / "cells.csv"
            )
            run_cli(deployment.settings, "load", "cells", directory / "cells.csv")
            deployment.send_messages(history)
            deployment.wait_until_processed()
            namespace = Namespace.open(deployment.settings)
            wait_until(lambda: request_live_refresh(namespace, False), deployment.workers)
            start_s = int(time.time()) + PREPARATION_S
            if start_s % SLOT_S + options.seconds + 2 * GOAL_S > SLOT_S:  # a closed slot has no nowcast
                start_s += -start_s % SLOT_S
            feed = encode_records(build_live_feed(records, chunk_size, start_s), directory)
            chunks = [feed.slice(start, start + chunk_size) for start in range(0, len(feed), chunk_size)]
            delays_s = measure_delays(deployment, chunks, start_s)
    print(
        f"{options.subscribers:,} simulated subscribers, {rate:,.0f} records a second, {len(chunks)} probes"
    )
    median_s, p99_s = np.quantile(delays_s, [0.5, 0.99])
    print(f"Produced to visible in a nowcast: median {median_s:.2f} s, p99 {p99_s:.2f} s (goal: {GOAL_S})")


if __name__ == "__main__":
    main()
