"""How cost and memory grow: a worker's engine on real Redis, at ten times the subscribers or the history.

The feed is random, not a city: every edge is equally busy, which is the worst case for caches. It has the
density of `celltide simulate`: eight records a subscriber a day, two in five of them data sessions. Each case
fills its window and is then timed over three more days of backlog, including expiry and the commit that
clears the backlog, which writes every stale feature row.
"""

import argparse
import secrets
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from benchmarks.peers import runner
from celltide.layout.clock import write_watermark
from celltide.layout.shards import list_shard_keys
from celltide.namespace import Namespace
from celltide.records import DATA
from celltide.settings import Settings
from celltide.store import Transaction
from scripts.servers import Redis
from streams.repartition.splitter import RecordSplitter
from streams.runtime.allocator import configure_allocators
from streams.sources.parsed import RECORDS_SCHEMA, ParsedBatch
from streams.storage.input_accounting import write_input_accounting
from streams.storage.shard_set import ShardSet

SUBSCRIBER_COUNT, EDGES_PER_SUBSCRIBER, CELL_COUNT = 1_000_000, 5, 2000
RECORDS_PER_SUBSCRIBER_DAY, DATA_SHARE, TIMED_DAY_COUNT, BATCH_SIZE = 8, 0.4, 3, 130_000
START_S, DAY_S = 1_735_686_000, 86_400
CASE_NAMES = ("subscribers", "history", "hub", "memory")
FIRST_PHONE_NUMBER = 39_300_000_000
HEADER = f"{'subscribers':>40}{'days':>6}{'CPU µs each':>14}{'100-record commit, ms':>24}{'restart s':>12}"


@dataclass(frozen=True)
class ScaleCase:
    name: str
    subscriber_count: int
    window_days: int
    has_hub: bool = False

    @property
    def edge_count(self) -> int:
        return self.subscriber_count * EDGES_PER_SUBSCRIBER


@dataclass
class ScaleMeasurements:
    cpu_us: float
    small_commit_ms: float
    memory_bytes: int
    restart_s: float
    leg_count: int


def generate_batch(
    case: ScaleCase, rng: np.random.Generator, record_count: int, start: float, end: float
) -> ParsedBatch:
    """Return `record_count` random records of `case` from `rng`, between epoch seconds `start` and `end`."""
    edge = rng.integers(0, case.edge_count, record_count)
    first_party, second_party = (
        edge % case.subscriber_count,
        (edge * 2_654_435_761 >> 7) % case.subscriber_count,
    )
    if case.has_hub:  # a third of all calls and texts are between anyone and subscriber 0
        second_party[rng.random(record_count) < 1 / 3] = 0
    swap, kind = rng.random(record_count) < 0.5, rng.integers(0, 2, record_count)
    caller, callee = np.where(swap, first_party, second_party), np.where(swap, second_party, first_party)
    kind[rng.random(record_count) < DATA_SHARE] = DATA
    columns = {
        "position": np.arange(record_count),
        "time": np.sort(rng.uniform(start, end, record_count)).astype(np.int64),
        "kind": kind,
        "duration": (kind == 0) * rng.exponential(120, record_count).astype(np.int32),
        "caller": FIRST_PHONE_NUMBER + caller,
        "callee": FIRST_PHONE_NUMBER + callee,
        "cell": (caller + rng.geometric(0.6, record_count)) % CELL_COUNT,
        "callee_cell": (callee + rng.geometric(0.6, record_count)) % CELL_COUNT,
    }
    frame = pl.DataFrame(columns).with_columns(direction=0, id=None, part=0, bytes=0)
    frame = frame.with_columns(pl.when(pl.col("kind") != DATA).then(pl.col("callee", "callee_cell")))
    return ParsedBatch(frame.select(RECORDS_SCHEMA.names()).cast(RECORDS_SCHEMA))


def generate_batches(case: ScaleCase, days: range, rng: np.random.Generator) -> Iterator[ParsedBatch]:
    records_per_day = case.subscriber_count * RECORDS_PER_SUBSCRIBER_DAY
    batches_per_day = max(1, records_per_day // BATCH_SIZE)
    for batch_index in range(days.start * batches_per_day, days.stop * batches_per_day):
        start = START_S + batch_index * DAY_S / batches_per_day
        yield generate_batch(
            case, rng, records_per_day // batches_per_day, start, start + DAY_S / batches_per_day
        )


class InProcessWorker:
    def __init__(self, namespace: Namespace, redis_pid: int) -> None:
        self.namespace, self.splitter, self.shard_set = (
            namespace,
            RecordSplitter(namespace),
            ShardSet(namespace),
        )
        self._redis_process = psutil.Process(redis_pid)
        for shard in range(namespace.settings.shards):
            self.shard_set.acquire_shard(shard)

    def process_batch(self, parsed: ParsedBatch, has_backlog: bool = False) -> float:
        """Apply and commit `parsed` as a worker with `has_backlog`. Return its and Redis's CPU seconds."""
        start_cpu_s, transaction = (
            time.process_time() + sum(self._redis_process.cpu_times()[:2]),
            Transaction(),
        )
        split = self.splitter.split_records(parsed.records, 1)
        write_input_accounting(self.namespace, transaction, parsed, split, 1, "feed")
        self.shard_set.apply(split.legs)
        self.shard_set.commit(transaction, write_behind=has_backlog)
        return time.process_time() + sum(self._redis_process.cpu_times()[:2]) - start_cpu_s


def measure_case(case: ScaleCase, store_settings: dict[str, str], redis_pid: int) -> ScaleMeasurements:
    configure_allocators()
    settings = Settings(timezone=runner.TIMEZONE.key, window_days=case.window_days, **store_settings)
    rng, last_day = np.random.default_rng(0), case.window_days + TIMED_DAY_COUNT
    worker = InProcessWorker(Namespace.open(settings, create=True), redis_pid)
    worker.process_batch(generate_batch(case, rng, 1000, START_S, START_S + 1))
    baseline_bytes = psutil.Process().memory_info().rss
    for parsed in generate_batches(case, range(case.window_days), rng):
        worker.process_batch(parsed, has_backlog=True)
    costs = [
        (worker.process_batch(parsed, has_backlog=True), len(parsed))
        for parsed in generate_batches(case, range(case.window_days, last_day), rng)
    ]
    memory, now = psutil.Process().memory_info().rss - baseline_bytes, START_S + last_day * DAY_S - 1
    costs.append((worker.process_batch(generate_batch(case, rng, 100, now, now)), 100))
    small_commit_s = np.mean(
        [worker.process_batch(generate_batch(case, rng, 100, now, now)) for _ in range(100)]
    )
    leg_count = sum(
        sum(shard.manifest.row_counts_by_day.values()) for shard in worker.shard_set.shards.values()
    )
    closing = Transaction()
    write_watermark(worker.namespace, closing, now + 1)
    worker.shard_set.commit(closing)
    namespace, worker, started_at = worker.namespace, None, time.perf_counter()
    InProcessWorker(namespace, redis_pid).process_batch(generate_batch(case, rng, 1000, now, now))
    cpu_s, record_count = np.sum(costs, axis=0)
    return ScaleMeasurements(
        1e6 * cpu_s / record_count, 1e3 * small_commit_s, memory, time.perf_counter() - started_at, leg_count
    )


def report_memory(case: ScaleCase, measurements: ScaleMeasurements, namespace: Namespace) -> None:
    budget_bytes = 600 * case.subscriber_count + 200 * case.edge_count
    print(f"Worker memory: {measurements.memory_bytes / 1e9:.2f} GB")
    if case.subscriber_count >= SUBSCRIBER_COUNT:  # below that, buffers of a fixed size outweigh the state
        print(
            runner.format_target(
                "  over 600 bytes a subscriber and 200 an edge",
                measurements.memory_bytes / budget_bytes,
                1,
                True,
            )
        )
    client, history_bytes = namespace.store.client, 0
    for key in list_shard_keys(namespace):
        history_bytes += sum(
            client.hstrlen(key, name) for name in client.hkeys(key) if name.startswith(b"rows:")
        )
    print(
        f"Store: {history_bytes / measurements.leg_count:.1f} bytes for each of "
        f"{measurements.leg_count:,} legs (goal: at most 16)"
    )
    other_bytes = client.info("memory")["used_memory"] - history_bytes
    print(
        f"  and {other_bytes / 1e9:.2f} GB more, {other_bytes / case.subscriber_count:.0f} bytes a subscriber"
    )


def run_case(case: ScaleCase, memory: bool = False) -> ScaleMeasurements:
    with tempfile.TemporaryDirectory() as directory, Redis(Path(directory)) as redis:
        store_settings = {"store": redis.address, "key": secrets.token_hex(32)}
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            measurements = executor.submit(measure_case, case, store_settings, redis.process.pid).result()
        print(
            f"{case.name:<28}{case.subscriber_count:>12,}{case.window_days:>6}{measurements.cpu_us:>14.2f}"
            f"{measurements.small_commit_ms:>24.1f}{measurements.restart_s:>12.1f}",
            flush=True,
        )
        if memory:
            report_memory(case, measurements, Namespace.open(Settings(**store_settings)))
    return measurements


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subscribers", type=int, default=SUBSCRIBER_COUNT, help="of the larger cases")
    parser.add_argument("--cases", nargs="+", choices=CASE_NAMES, default=CASE_NAMES[:3])
    options = parser.parse_args()
    print(HEADER)
    large_count, small_count = options.subscribers, options.subscribers // 10
    base = run_case(ScaleCase("Base", small_count, 9))
    larger_cases = {
        "subscribers": ScaleCase("Ten times the subscribers", large_count, 9),
        "history": ScaleCase("Ten times the history", small_count, 90),
    }
    results = [(case, run_case(case)) for name, case in larger_cases.items() if name in options.cases]
    if "hub" in options.cases:
        run_case(ScaleCase("A hub that everyone calls", large_count, 9, has_hub=True))
    if "memory" in options.cases:
        run_case(ScaleCase("Full window", large_count, 30), memory=True)
    for case, measurements in results:
        goal = 1.3 if case.subscriber_count > small_count else 1.5
        print(
            runner.format_target(
                f"{case.name}: cost of a record", measurements.cpu_us / base.cpu_us, goal, True
            )
        )
        print(
            runner.format_target(
                f"{case.name}: cost of a small commit",
                measurements.small_commit_ms / base.small_commit_ms,
                1.5,
                True,
            )
        )


if __name__ == "__main__":
    main()
