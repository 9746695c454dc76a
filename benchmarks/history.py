"""With the setting `history`: Redis's memory for each further subscriber, and its longest command.

Each case ingests a simulated city into an empty Redis with every model, then one more day, so that the
changelog and expiry are in use. A command's time is wall time inside Redis, so run this on a quiet machine.
"""

import argparse
import tempfile
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

import redis

from benchmarks.peers import runner
from scripts.servers import Redis
from streams.simulator.city import START, City
from streams.simulator.files import write_city, write_records

GOAL_BYTES, GOAL_COMMAND_MS = 2000, 50
# These follow the map, which the simulator enlarges with the city up to 100,000 subscribers.
AREA_KINDS = (
    "activity",
    "actuals",
    "forecast",
    "geographies",
    "nowcasts",
    "shapes",
    "track_record",
    "weights",
    "zone",
)
TABLE_NAMES = ("cells", "labels", "ratings", "customers")


def measure_case(subscriber_count: int, window_days: int, shard_count: int) -> Counter[str]:
    """Print the case's longest command, and return its bytes in Redis by kind of key, and in `objects`."""
    with (
        tempfile.TemporaryDirectory() as name,
        Redis(Path(name, "redis"), {"latency-tracking-info-percentiles": 100}) as server,
    ):
        directory, city = Path(name), City(subscriber_count)
        write_city(city, directory, START, window_days, format="parquet")
        end = START + timedelta(window_days)
        write_records(city.batches(end, end + timedelta(1), False), directory / "next.parquet")
        environment = runner.build_cli_environment(
            store=server.address,
            key="ab" * 32,
            history=directory / "history",
            window_days=window_days,
            shards=shard_count,
        )
        for table in TABLE_NAMES:
            runner.run_cli(environment, "load", table, directory / f"{table}.csv")
        runner.run_cli(environment, "ingest", directory / "cdr.parquet", "--no-models")
        runner.run_cli(environment, "ingest", directory / "next.parquet")

        client: Any = redis.from_url(server.address)
        duration_us, command = max(
            (values["p100"], name.removeprefix("latency_percentiles_usec_"))
            for name, values in client.info("latencystats").items()
        )
        print(
            f"{subscriber_count:,} subscribers, {window_days} days: longest command"
            f" {duration_us / 1000:.1f} ms ({command})   goal: under {GOAL_COMMAND_MS} ms"
        )
        sizes: Counter[str] = Counter()
        for key in client.scan_iter():
            kind = ":".join(part for part in key.decode().split(":")[2:] if not part.isdigit())
            sizes[kind] += client.memory_usage(key, samples=0)
        sizes["objects"] = sum(path.stat().st_size for path in directory.glob("history/*/*/*"))
        return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subscribers", type=int, nargs=2, default=[100_000, 150_000])
    parser.add_argument("--windows", type=int, nargs="+", default=[14, 42], help="in days")
    parser.add_argument("--shards", type=int, default=16)
    arguments = parser.parse_args()
    for window_days in arguments.windows:
        small, large = (measure_case(count, window_days, arguments.shards) for count in arguments.subscribers)
        added_count = arguments.subscribers[1] - arguments.subscribers[0]
        growth = Counter({kind: round((large[kind] - small[kind]) / added_count) for kind in large})
        object_bytes = growth.pop("objects")
        subscriber_growth = Counter(
            {kind: growth[kind] for kind in growth if not kind.startswith(AREA_KINDS)}
        )
        print(
            f"{window_days} days: Redis grows by {growth.total():,} bytes a subscriber"
            f"   goal: at most {GOAL_BYTES:,}\n"
            f"  Without the tables by area: {sum(subscriber_growth.values()):,}\n"
            f"  {', '.join(f'{kind} {size}' for kind, size in growth.most_common(16))}\n"
            f"  The objects grow by {object_bytes:,} bytes, including those in their grace period."
        )


if __name__ == "__main__":
    main()
