"""A simulated city end to end, with every model: the time and the memory of each step.

The store is a Redis with `appendonly yes`, and `history` is a directory. Memory is the peak of the resident
sizes of Celltide's processes and Redis, added together. CPU time includes Redis's, and not the broker's.
With `--directory`, a later run can continue with other `--steps`.

simulate  write the city's files
ingest    count its records, and load its tables
refresh   fit every model from scratch, in one process
worker    start a worker on that state, send it the next day through Kafka, and wait for every model
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import polars as pl
import psutil

from celltide.namespace import Namespace
from celltide.settings import Settings
from scripts.servers import PRODUCTION_REDIS_SETTINGS, Kafka, Redis
from scripts.workers import WorkerSubprocess, has_processed_records, read_record_counts, run_cli, wait_until
from streams.kafka.admin import AdminClient
from streams.runtime.scheduler.service import request_live_refresh
from streams.simulator.city import START, TIMEZONE

STEPS = ("simulate", "ingest", "refresh", "worker")
SAMPLE_INTERVAL_S, TIMEOUT_S, PARTITION_COUNT, MAX_MEMORY_GB = 0.2, 7200, 4, 8


def list_product_processes(redis: Redis) -> list[psutil.Process]:
    """Return `redis` and this process's descendants that run Python. A fork of Redis shares its pages."""
    processes = [psutil.Process(redis.process.pid)]
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            processes += [process] if process.name().startswith("python") else []
    return processes


@contextmanager
def measure_step(name: str, redis: Redis) -> Iterator[None]:
    """Print the wall time, the CPU time and the peak memory of the enclosed step `name`, with `redis`."""
    start_cpu_s = {process.pid: sum(process.cpu_times()[:2]) for process in list_product_processes(redis)}
    cpu_s, peak_sizes, is_finished = {}, [0], threading.Event()

    def sample_processes() -> None:
        nonlocal peak_sizes
        while not is_finished.wait(SAMPLE_INTERVAL_S):
            sizes = []
            for process in list_product_processes(redis):
                with suppress(psutil.Error):
                    sizes.append(process.memory_info().rss)
                    cpu_s[process.pid] = sum(process.cpu_times()[:2]) - start_cpu_s.get(process.pid, 0)
            peak_sizes = max(peak_sizes, sizes, key=sum)

    sampler, started_at = threading.Thread(target=sample_processes, daemon=True), time.perf_counter()
    sampler.start()
    yield
    is_finished.set()
    sampler.join()
    parts = " + ".join(f"{size / 1e9:.2f}" for size in peak_sizes)
    print(
        f"{name:<36}{time.perf_counter() - started_at:>8.0f}{sum(cpu_s.values()):>8.0f}"
        f"{sum(peak_sizes) / 1e9:>8.2f}   ({parts}, Redis first)",
        flush=True,
    )


def simulate_days(settings: Settings, directory: Path, subscriber_count: int, days: range) -> None:
    start_date = (START + timedelta(days.start)).date()
    sizes = "--subscribers", subscriber_count, "--start", start_date, "--days", len(days)
    run_cli(settings, "simulate", directory, *sizes, "--format", "parquet")


def run_live_day(settings: Settings, directory: Path, redis: Redis) -> None:
    """Run a worker with `settings` on the store in `redis`, for the day simulated in `directory`."""
    with tempfile.TemporaryDirectory() as name, Kafka(Path(name)) as kafka:
        settings = settings.model_copy(update={"kafka": kafka.address})
        with AdminClient(settings) as admin:
            admin.ensure_topic("cdr", PARTITION_COUNT)
        namespace, record_count = Namespace.open(settings), read_record_counts(settings)["read"]
        run_cli(settings, "produce", directory / "cdr.parquet", "--topic", "cdr")
        record_count += pl.scan_parquet(directory / "cdr.parquet").select(pl.len()).collect().item()
        with WorkerSubprocess(settings, "cdr", directory / "worker.log") as worker:
            with measure_step("Worker starts, counts the next day", redis):
                wait_until(lambda: has_processed_records(settings, record_count), [worker], TIMEOUT_S)
            with measure_step("Every model catches up", redis):
                wait_until(lambda: request_live_refresh(namespace, False), [worker], TIMEOUT_S)
            worker.stop()


def run_steps(directory: Path, steps: list[str], subscriber_count: int, day_count: int) -> None:
    city, next_day = directory / "city", directory / "next_day"
    with Redis(directory / "redis", PRODUCTION_REDIS_SETTINGS) as redis:
        history = str(directory / "history")
        settings = Settings(store=redis.address, key="ab" * 32, timezone=TIMEZONE, history=history)
        print(f"{subscriber_count:,} simulated subscribers, {day_count} days. Goal: {MAX_MEMORY_GB} GB")
        print(f"{'':<36}{'wall s':>8}{'CPU s':>8}{'GB':>8}")
        if "simulate" in steps:
            simulate_days(settings, city, subscriber_count, range(day_count))
            simulate_days(settings, next_day, subscriber_count, range(day_count, day_count + 1))
        if "ingest" in steps:
            with measure_step("ingest --no-models", redis):
                run_cli(settings, "ingest", city / "cdr.parquet", "--no-models")
            with measure_step("load, four tables", redis):
                for table in ("cells", "customers", "labels", "survey"):
                    run_cli(settings, "load", table, city / f"{table}.csv")
        if "refresh" in steps:
            with measure_step("refresh --cold", redis):
                run_cli(settings, "refresh", "--cold")
        if "worker" in steps:
            run_live_day(settings, next_day, redis)
        if steps != ["simulate"]:
            redis_bytes = Namespace.open(settings).store.client.info("memory")["used_memory"]
            history_bytes = sum(path.stat().st_size for path in Path(history).rglob("*"))
            print(
                f"{read_record_counts(settings)['read']:,} records. For each subscriber, Redis holds"
                f" {redis_bytes / subscriber_count / 1e3:.2f} kB and the history"
                f" {history_bytes / subscriber_count / 1e3:.1f} kB"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--subscribers", type=int, default=1_000_000)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--directory", type=Path, help="where to keep the files and the store")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = (options.directory or Path(name)).absolute()
        run_steps(directory, options.steps, options.subscribers, options.days)


if __name__ == "__main__":
    main()
