"""A Redis server, and a Sentinel."""

from collections.abc import Mapping
from pathlib import Path

from .downloads import (
    ensure_conda_executable,
)
from .process import (
    HOST,
    ServerProcess,
    find_free_ports,
)

# As docs/operations.md recommends.
PRODUCTION_REDIS_SETTINGS = {"appendonly": "yes", "rdbcompression": "no"}


class Redis(ServerProcess):
    """A redis-server that persists nothing unless `settings` say so. `address` is its `redis://` URL."""

    ready_line = "Ready to accept connections"

    def __init__(self, directory: Path, settings: Mapping[str, object] | None = None) -> None:
        (self.port,) = find_free_ports(1)
        self.address = f"redis://{HOST}:{self.port}/0"
        defaults = {"bind": HOST, "port": self.port, "save": '""', "set-proc-title": "no"}
        super().__init__(directory, {**defaults, **(settings or {})})

    def prepare_command(self) -> list[str]:
        config = self.directory / "redis.conf"
        config.write_text("".join(f"{name} {value}\n" for name, value in self.settings.items()))
        return [ensure_conda_executable("redis-server"), str(config), "--dir", str(self.directory)]


class Sentinel(Redis):
    """A Sentinel that monitors `primary` under `service_name`, and fails over with `quorum` votes."""

    ready_line = "+monitor master"

    def __init__(self, directory: Path, primary: Redis, service_name: str, quorum: int) -> None:
        settings = {
            f"sentinel monitor {service_name}": f"{HOST} {primary.port} {quorum}",
            f"sentinel down-after-milliseconds {service_name}": 1000,
            f"sentinel failover-timeout {service_name}": 3000,
        }
        super().__init__(directory, settings)

    def prepare_command(self) -> list[str]:
        return [*super().prepare_command(), "--sentinel"]
