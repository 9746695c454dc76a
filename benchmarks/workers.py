"""Workers on a real broker and Redis, which this starts. Name the parts to run, or none for the first three.

scaling   CPU per record of two workers against one, Redis's share included
latency   from producing a record to seeing it in a query, at half the top rate
failover  how soon a killed worker's shards are served again, with a million subscribers
leader    how soon forecasts resume after the leader is killed while the other models are being fitted
steady    memory and store size over three windows of a steady feed
"""

import argparse
import json
import secrets
import signal
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil
import redis

from benchmarks.peers.runner import format_target
from celltide import Client
from celltide.errors import UnknownSubscriber
from celltide.layout.model_summaries import read_model_summaries
from celltide.namespace import Namespace
from celltide.settings import Settings
from celltide.status import read_status
from scripts.servers import PRODUCTION_REDIS_SETTINGS, Kafka, Redis
from scripts.workers import WorkerSubprocess, has_processed_records, run_cli, wait_until
from streams.admin.produce import RoundRobinProducer, encode_files
from streams.kafka.admin import AdminClient
from streams.kafka.batch_client import BatchClient
from streams.kafka.record_batches import MessageBuffer
from streams.simulator.city import START, City
from streams.simulator.files import write_records

PARTITION_COUNT, WARM_UP_RECORD_COUNT, TIMEOUT_S = 4, 20_000, 1200
SECRET_KEY = secrets.token_hex(32)


def simulate_messages(city: City, first_day: float, last_day: float, directory: Path) -> MessageBuffer:
    path = directory / "cdr.parquet"
    write_records(city.batches(START + timedelta(first_day), START + timedelta(last_day), dirty=True), path)
    return MessageBuffer.concat(
        [values for values, _ in encode_files(Settings(timezone="Europe/Rome"), [path])]
    )


class WorkerDeployment:
    """Workers on a private topic and Redis. The constructor waits until the shards are balanced."""

    def __init__(
        self, kafka: str, directory: Path, stack: ExitStack, worker_count: int, *flags: object
    ) -> None:
        self.topic, self.sent_count = secrets.token_hex(4), 0
        self.redis = stack.enter_context(Redis(directory / self.topic, PRODUCTION_REDIS_SETTINGS))
        self.settings = Settings(kafka=kafka, store=self.redis.address, key=SECRET_KEY, namespace=self.topic)
        stack.enter_context(AdminClient(self.settings)).ensure_topic(self.topic, PARTITION_COUNT)
        self._producer = RoundRobinProducer(
            stack.enter_context(BatchClient(self.settings)), self.topic, PARTITION_COUNT
        )
        flags = "--timezone", "Europe/Rome", *flags
        log_paths = (self.redis.directory / f"{index}.log" for index in range(worker_count))
        self.workers = [
            stack.enter_context(WorkerSubprocess(self.settings, self.topic, log_path, *flags))
            for log_path in log_paths
        ]
        shards_per_worker = self.settings.shards // worker_count
        wait_until(
            lambda: all(len(worker.assigned_shards) == shards_per_worker for worker in self.workers),
            self.workers,
        )

    def send_messages(self, values: MessageBuffer) -> None:
        self._producer.send(values)
        self.sent_count += len(values)

    def wait_until_processed(self) -> None:
        wait_until(
            lambda: has_processed_records(self.settings, self.sent_count) or time.sleep(0.1),
            self.workers,
            TIMEOUT_S,
        )

    def get_cpu_s(self) -> float:
        return sum(
            sum(psutil.Process(server.process.pid).cpu_times()[:2]) for server in [*self.workers, self.redis]
        )

    def time_backlog(self, backlog: MessageBuffer) -> tuple[float, float]:
        """Return CPU and wall microseconds per record for `backlog`, sent while the workers are suspended."""
        for worker in self.workers:
            worker.suspend()
        self.send_messages(backlog)
        cpu_s, started_at = self.get_cpu_s(), time.perf_counter()
        for worker in self.workers:
            worker.resume()
        self.wait_until_processed()
        return (self.get_cpu_s() - cpu_s) * 1e6 / len(backlog), (
            time.perf_counter() - started_at
        ) * 1e6 / len(backlog)


@contextmanager
def start_deployment(
    kafka: str, directory: Path, worker_count: int, *flags: object
) -> Iterator[WorkerDeployment]:
    with ExitStack() as stack:
        yield WorkerDeployment(kafka, directory, stack, worker_count, *flags)


def measure_backlog_costs(
    kafka: str, directory: Path, worker_count: int, feed: MessageBuffer
) -> list[tuple[float, float]]:
    """Return the costs of the two halves of `feed` for `worker_count` workers.

    In the first half, every phone number is new to every worker.
    """
    with start_deployment(
        kafka, directory, worker_count, "--no-models", "--session-timeout", 60
    ) as deployment:
        deployment.time_backlog(feed.slice(0, WARM_UP_RECORD_COUNT))
        return [
            deployment.time_backlog(feed.slice(*span))
            for span in pairwise([WARM_UP_RECORD_COUNT, len(feed) // 2, len(feed)])
        ]


def measure_scaling(kafka: str, directory: Path, options: argparse.Namespace) -> None:
    feed = simulate_messages(City(options.subscribers), 0, 14, directory)
    print(f"{len(feed):,} simulated records of {options.subscribers:,} subscribers; the better of two runs")
    costs = np.array(
        [
            [measure_backlog_costs(kafka, directory, worker_count, feed) for worker_count in (1, 2)]
            for _ in range(2)
        ]
    ).min(0)
    for week, (one_worker, two_workers) in zip(("first", "second"), costs.swapaxes(0, 1), strict=True):
        for name, (cpu_us, wall_us) in (("One worker", one_worker), ("Two workers", two_workers)):
            print(f"{name}, {week} week: {cpu_us:.2f} µs of CPU and {wall_us:.2f} µs of wall time a record")
        print(
            format_target(
                f"CPU per record, two workers over one, {week} week",
                two_workers[0] / one_worker[0],
                1.15,
                True,
            )
        )


def measure_latency(kafka: str, directory: Path, options: argparse.Namespace) -> None:
    feed = simulate_messages(City(options.subscribers), 0, 14, directory)
    rate = 0.5e6 / measure_backlog_costs(kafka, directory, 1, feed)[1][1]
    with start_deployment(kafka, directory, 1, *([] if options.models else ["--no-models"])) as deployment:
        deployment.send_messages(feed.slice(0, WARM_UP_RECORD_COUNT))
        deployment.wait_until_processed()
        client, probe_times, delays_s = (
            Client(store=deployment.redis.address, key=SECRET_KEY, namespace=deployment.topic),
            [],
            [],
        )
        sender = ThreadPoolExecutor(1).submit(_send_with_probes, deployment, feed, rate, probe_times)
        while not sender.done() or len(delays_s) < len(probe_times):
            with suppress(IndexError, UnknownSubscriber):
                while True:
                    sent_at = probe_times[len(delays_s)]
                    client.subscriber(f"probe{len(delays_s)}")
                    delays_s.append(time.perf_counter() - sent_at)
            time.sleep(0.02)
        sender.result()
    print(f"{rate:,.0f} records a second, which is half the top rate, with {len(probe_times)} probes")
    print(f"Produced to visible: median {np.median(delays_s):.2f} s")
    print(f"Produced to visible: p99 {np.quantile(delays_s, 0.99):.2f} s (goal: under 2)")


def _send_with_probes(
    deployment: WorkerDeployment, feed: MessageBuffer, rate: float, probe_times: list[float]
) -> None:
    """Send `feed` at `rate` records per second, and append each probe's due time to `probe_times`.

    A probe is an SMS from a new subscriber. Its latency counts from when it is due, even if sending lags.
    """
    chunk_size, started_at = int(rate / 25), time.perf_counter()
    for index, first in enumerate(range(WARM_UP_RECORD_COUNT, len(feed), chunk_size)):
        due_at = started_at + (first - WARM_UP_RECORD_COUNT) / rate
        time.sleep(max(due_at - time.perf_counter(), 0))
        probe = {"time": START.isoformat(), "kind": "sms", "caller": f"probe{index}", "callee": "probed"}
        probe["time"] = _read_timestamp(feed, first) or probe["time"]
        deployment.send_messages(
            MessageBuffer.concat(
                [
                    feed.slice(first, first + chunk_size),
                    MessageBuffer.from_payloads([json.dumps(probe).encode()]),
                ]
            )
        )
        probe_times.append(due_at)


def _read_timestamp(feed: MessageBuffer, index: int) -> int | None:
    with suppress(ValueError, KeyError, TypeError):
        return int(json.loads(next(iter(feed.slice(index, index + 1))))["time"])
    return None


def measure_failover(kafka: str, directory: Path, options: argparse.Namespace) -> None:
    """Time from the broker's eviction of a killed worker to a commit of new records in every shard."""
    city = City(options.population)
    with start_deployment(kafka, directory, 2, "--no-models", "--session-timeout", 10) as deployment:
        for quarter in range(3):
            deployment.send_messages(simulate_messages(city, quarter / 4, (quarter + 1) / 4, directory))
        later_messages = simulate_messages(city, 0.75, 0.76, directory).slice(0, 10_000)
        deployment.wait_until_processed()
        namespace, (killed_worker, surviving_worker) = Namespace.open(deployment.settings), deployment.workers
        print(
            f"{read_status(namespace)['subscribers']:,} simulated subscribers, "
            f"{deployment.sent_count:,} records, two workers"
        )
        deployment.workers, killed_at = [surviving_worker], time.time()
        killed_worker.kill()
        deployment.send_messages(later_messages)
        deployment.wait_until_processed()
        served_at = time.time()
        rebalance = [line for line in surviving_worker.log_text.splitlines() if "rebalancing" in line][-1]
        # The worker learns of it at its next heartbeat, up to a second after the broker.
        noticed_at = datetime.strptime(rebalance[:23], "%Y-%m-%d %H:%M:%S,%f").timestamp() - 1
        print(f"The group noticed after {noticed_at - killed_at:.1f} s, with a session timeout of 10 s")
        print(f"Served again {served_at - noticed_at:.1f} s later (goal: at most 10)")
        if options.upkeep:
            surviving_worker.stop()
            replay = (
                "--topic",
                deployment.topic,
                "--namespace",
                "again",
                "--timezone",
                "Europe/Rome",
                "--no-models",
            )
            for command in (
                ["forget", json.loads(next(iter(later_messages)))["caller"]],
                ["replay", *replay],
            ):
                started_at = time.perf_counter()
                run_cli(deployment.settings, *command)
                print(f"celltide {command[0]} on this state: {time.perf_counter() - started_at:.1f} s")


def measure_leader(kafka: str, directory: Path, options: argparse.Namespace) -> None:
    """Time from the leader's death, just after its first forecast, to a forecast from a later origin."""
    city, last_day = City(options.subscribers), 7.5
    later_messages = simulate_messages(city, last_day, last_day + 2 / 24, directory)
    with start_deployment(kafka, directory, 2, "--session-timeout", 10) as deployment:
        deployment.send_messages(simulate_messages(city, 0, last_day, directory))
        deployment.wait_until_processed()
        namespace = Namespace.open(deployment.settings)

        def wait_for_origin(min_origin: datetime) -> None:
            def has_origin() -> bool:
                origin = read_model_summaries(namespace).get("activity", {}).get("origin")
                return bool(origin) and datetime.fromisoformat(origin) >= min_origin

            wait_until(has_origin, deployment.workers, TIMEOUT_S)

        wait_for_origin(START + timedelta(last_day, hours=-1))
        follower, leader = sorted(
            deployment.workers,
            key=lambda worker: b"\ncelltide_leader 1" in urlopen(f"{worker.metrics_url}/metrics").read(),
        )
        deployment.workers, killed_at = [follower], time.perf_counter()
        leader.kill()
        deployment.send_messages(later_messages)
        wait_for_origin(START + timedelta(last_day, hours=0.5))
        duration_s = time.perf_counter() - killed_at
    print(f"{options.subscribers:,} simulated subscribers, {last_day} days, a session timeout of 10 s")
    print(f"The next forecast came {duration_s:.1f} s after the leader's death (goal: at most 15)")


def measure_steady(kafka: str, directory: Path, options: argparse.Namespace) -> None:
    city, days, sizes = City(options.subscribers), 14, []
    with start_deployment(kafka, directory, 1, "--no-models", "--window-days", days) as deployment:
        client, worker = (
            redis.Redis.from_url(deployment.redis.address),
            psutil.Process(deployment.workers[0].process.pid),
        )
        for day in range(3 * days):
            deployment.send_messages(simulate_messages(city, day, day + 1, directory))
            deployment.wait_until_processed()
            sizes.append((worker.memory_info().rss, client.info("memory")["used_memory_dataset"]))
    print(
        f"{deployment.sent_count:,} simulated records of {options.subscribers:,} subscribers, "
        f"in a window of {days} days"
    )
    peaks = np.reshape(sizes, (3, days, 2)).max(1) / 1e6
    for name, (first, second, third) in zip(("Worker's memory", "Store"), peaks.T, strict=True):
        print(f"{name}, peak in each window: {first:.0f}, {second:.0f}, {third:.0f} MB")
        print(format_target(f"{name}, third window over second", third / second, 1.05, True))


def main() -> None:
    parts = {
        part.__name__.removeprefix("measure_"): part
        for part in (measure_scaling, measure_latency, measure_failover, measure_leader, measure_steady)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*parts][:3], metavar="PART")
    parser.add_argument("--subscribers", type=int, default=20_000)
    parser.add_argument("--population", type=int, default=1_000_000, help="subscribers, for failover")
    parser.add_argument("--models", action="store_true", help="run the model service, for latency")
    parser.add_argument("--upkeep", action="store_true", help="after failover, time forget and replay")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    selected_parts = [parts.get(name) or parser.error(f"there is no part {name}") for name in options.parts]
    with tempfile.TemporaryDirectory() as name, Kafka(Path(name, "kafka")) as kafka:
        for part in selected_parts:
            part(kafka.address, Path(name), options)
            print(flush=True)


if __name__ == "__main__":
    main()
