"""Kafka to committed state: `celltide worker` beside Flink SQL, three Python processors, and decoding.

All read a simulated city's dirty feed from a real broker that this starts. The tables of every peer but
Flink's light job must equal Celltide's. Flink's full job reads only the feed's beginning, as do Quix and
Faust unless given `--whole`. Start-up is the cost of a topic of 1,000 records, and is left out of the cost
per record. Celltide's CPU time includes Redis's, and its model service's until every model has caught up. No
figure includes the broker's.
"""

import argparse
import secrets
import tempfile
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

import polars as pl
import psutil

from benchmarks import flink
from benchmarks.peers import runner
from benchmarks.peers.runner import (
    BYTEWAX,
    DECODE_BASELINE,
    FAUST,
    QUIX,
    BenchmarkPeer,
    BenchmarkResult,
    RunCost,
)
from benchmarks.topics import PARTITION_COUNT, BenchmarkTopic, fill_topic
from celltide.layout.clock import read_watermark
from celltide.namespace import Namespace
from celltide.records import SLOT_S
from celltide.settings import Settings
from scripts.servers import PRODUCTION_REDIS_SETTINGS, Kafka, Redis
from scripts.workers import WorkerSubprocess, build_environment, has_processed_records, wait_until
from streams.runtime.scheduler.service import request_live_refresh
from streams.runtime.watermark_generator import INITIAL_DELAY_S
from streams.simulator.city import START, TIMEZONE, City
from streams.simulator.files import write_records
from streams.storage.stream_time_tracker import read_window

STARTUP_RECORD_COUNT = 1000
WORKER = BenchmarkPeer("The worker", "")  # whose tables are checked against a file ingest
# The full job's state for the whole feed overflows its heap.
FLINK_FULL_RECORD_COUNT, FLINK_CHECK_RECORD_COUNT = 500_000, 100_000
PYTHON_PEERS = {"bytewax": BYTEWAX, "quix": QUIX, "faust": FAUST}
PEER_NAMES = ("flink-light", "flink-full", *PYTHON_PEERS)
PREFIX_RECORD_COUNTS = {QUIX: 100_000, FAUST: 20_000}


def get_process_tree_cpu_s(pid: int) -> float:
    """Return the CPU seconds used so far by the process `pid` and its descendants."""
    process = psutil.Process(pid)
    cpu_s = 0.0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            cpu_s += sum(member.cpu_times()[:4])
    return cpu_s


def has_closed_backlog(namespace: Namespace) -> bool:
    """Return whether the watermark of `namespace`, up to which models are fitted, has passed the backlog."""
    return read_window(namespace).stream_time - read_watermark(namespace) <= INITIAL_DELAY_S + SLOT_S


def run_worker(topic: BenchmarkTopic, directory: Path, flags: list[str]) -> tuple[RunCost, Path]:
    """Run a worker with `flags` on a private Redis in `directory`, until all of `topic` is committed.

    Return its cost and the directory of its exported tables.
    """
    with Redis(directory, PRODUCTION_REDIS_SETTINGS) as redis:
        settings = Settings(
            store=redis.address,
            kafka=topic.broker_address,
            key=secrets.token_hex(32),
            namespace=secrets.token_hex(4),
            timezone=TIMEZONE,
        )
        started_at = time.perf_counter()
        with WorkerSubprocess(settings, topic.name, directory / "worker.log", *flags) as worker:
            wait_until(lambda: has_processed_records(settings, topic.record_count), [worker], timeout_s=3600)
            if "--no-models" not in flags:  # models wait during a backlog, so their work is still to come
                namespace = Namespace.open(settings)
                wait_until(partial(has_closed_backlog, namespace), [worker])
                wait_until(lambda: request_live_refresh(namespace, False), [worker], timeout_s=3600)
            wall_s = time.perf_counter() - started_at
            cost = RunCost(
                topic.record_count,
                get_process_tree_cpu_s(worker.process.pid) + get_process_tree_cpu_s(redis.process.pid),
                wall_s,
            )
            worker.stop()
        return cost, runner.export_tables(build_environment(settings), directory / "exports")


def measure_workers(
    flags_by_name: dict[str, list[str]],
    startup_topic: BenchmarkTopic,
    topic: BenchmarkTopic,
    work_directory: Path,
    repeat_count: int,
) -> list[tuple[BenchmarkResult, Path]]:
    """Return the cheapest of `repeat_count` runs on `topic` for each of `flags_by_name`, and its exports.

    The runs alternate, so that drift in the machine's speed affects each set of flags equally.
    """

    def run_cheapest(topic: BenchmarkTopic, run_count: int) -> list[tuple[RunCost, Path]]:
        rounds = [
            [
                run_worker(topic, Path(tempfile.mkdtemp(dir=work_directory)), flags)
                for flags in flags_by_name.values()
            ]
            for _ in range(run_count)
        ]
        return [min(runs, key=lambda run: run[0].cpu_s) for runs in zip(*rounds, strict=True)]

    # Start-up has one run more, since the first may have to compile.
    runs = zip(run_cheapest(startup_topic, repeat_count + 1), run_cheapest(topic, repeat_count), strict=True)
    results = [
        (BenchmarkResult(name, startup_cost, cost), exports)
        for name, ((startup_cost, _), (cost, exports)) in zip(flags_by_name, runs, strict=True)
    ]
    print(*(result for result, _ in results), sep="\n", flush=True)
    return results


def measure_peer(
    peer: BenchmarkPeer, startup_topic: BenchmarkTopic, topic: BenchmarkTopic, work_directory: Path
) -> tuple[BenchmarkResult, Path]:
    def run_on_topic(topic: BenchmarkTopic) -> RunCost:
        directory = work_directory / f"{peer.module}-{topic.name}"
        arguments = [topic.broker_address, topic.name, directory, topic.record_count, PARTITION_COUNT]
        return runner.run_peer(peer, arguments, directory, topic.record_count)

    result = BenchmarkResult(peer.name, run_on_topic(startup_topic), run_on_topic(topic))
    print(result, flush=True)
    return result, work_directory / f"{peer.module}-{topic.name}"


def ingest_and_export(records: pl.DataFrame, directory: Path, *flags: str) -> Path:
    """Ingest `records` with `flags`, and export Celltide's tables to `directory`."""
    directory.mkdir()
    write_records(iter([records]), directory / "cdr.parquet")
    environment = runner.build_cli_environment(store=directory / "celltide.db")
    runner.run_cli(environment, "ingest", directory / "cdr.parquet", "--no-models", *flags)
    return runner.export_tables(environment, directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subscribers", type=int, default=20_000)
    parser.add_argument("--days", type=int, default=14)
    parser.add_argument("--window-days", type=int, default=7, help="under --days, so that days expire")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3, help="runs of Celltide and of each Flink job")
    parser.add_argument("--peers", nargs="*", choices=PEER_NAMES, default=PEER_NAMES)
    parser.add_argument("--whole", action="store_true", help="give the slow peers the whole topic too")
    options = parser.parse_args()
    feed = City(options.subscribers, options.seed).records(START, START + timedelta(options.days), dirty=True)
    feed = feed.filter(pl.col("part").is_null())

    with tempfile.TemporaryDirectory() as name, Kafka(Path(name, "kafka")) as kafka:
        work_directory = Path(name)
        startup_topic = fill_topic(kafka.address, "start-up", feed.head(STARTUP_RECORD_COUNT))
        full_topic = fill_topic(kafka.address, "cdr", feed)

        @cache
        def prepare_prefix(record_count: int) -> tuple[BenchmarkTopic, Path]:
            """Return a topic of the feed's first `record_count` records, and Celltide's tables for them."""
            prefix, label = feed.head(record_count), f"cdr-{record_count}"
            topic = full_topic if len(prefix) == len(feed) else fill_topic(kafka.address, label, prefix)
            return topic, ingest_and_export(prefix, work_directory / label)

        print(f"{options.subscribers:,} simulated subscribers, {options.days} days\n{runner.RESULT_HEADER}")
        decoding, _ = measure_peer(DECODE_BASELINE, startup_topic, full_topic, work_directory)
        window_flags = ["--window-days", str(options.window_days)]
        flags_by_name = {"Celltide": [*window_flags, "--no-models"], "Celltide with its models": window_flags}
        (counting, exports), (modelling, _) = measure_workers(
            flags_by_name, startup_topic, full_topic, work_directory, options.repeats
        )
        expected = ingest_and_export(feed, work_directory / "window", *window_flags)
        runner.check_tables_equal(WORKER, exports, expected)
        results = {}
        for peer_name in options.peers:
            if peer := PYTHON_PEERS.get(peer_name):
                record_count = len(feed) if options.whole else PREFIX_RECORD_COUNTS.get(peer, len(feed))
                topic, expected = prepare_prefix(record_count)
                results[peer_name], directory = measure_peer(peer, startup_topic, topic, work_directory)
                runner.check_tables_equal(peer, directory, expected)
            else:
                job_name = peer_name.removeprefix("flink-")
                topic = full_topic if job_name == "light" else prepare_prefix(FLINK_FULL_RECORD_COUNT)[0]
                results[peer_name] = flink.measure_job(job_name, startup_topic, topic, options.repeats)
                if job_name == "full":
                    flink.check_tables(*prepare_prefix(FLINK_CHECK_RECORD_COUNT), work_directory / "flink")

    print()
    for peer_name, result in results.items():
        counting_goal = 5 if peer_name in PYTHON_PEERS else 6
        print(
            runner.format_target(f"Rate over {result.name}", result.cpu_us / counting.cpu_us, counting_goal)
        )
        if peer_name not in PYTHON_PEERS:
            print(runner.format_target("  with every model on", result.cpu_us / modelling.cpu_us, 4))
    print(runner.format_target("Rate with models over without", counting.cpu_us / modelling.cpu_us, 0.7))
    print(f"Fetching and decoding take {decoding.cpu_us / counting.cpu_us:.0%} of Celltide's CPU time.")


if __name__ == "__main__":
    main()
