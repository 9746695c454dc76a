"""A Kafka and a Redis that outlive the process that started them."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

from .kafka import (
    Kafka,
)
from .process import (
    find_executable,
)
from .redis import Redis


def _find_running_server(directory: Path) -> dict | None:
    """Return the pid and address recorded in `directory`, if that same process is still running."""
    pid_file = directory / "running.json"
    if not pid_file.exists():
        return None
    server = json.loads(pid_file.read_text())
    ps = [find_executable("ps", "procps"), "-ww", "-o", "args=", "-p", str(server["pid"])]
    return server if str(directory) in subprocess.run(ps, capture_output=True, text=True).stdout else None


def ensure_shared_server(server_class: type[Kafka] | type[Redis], root_directory: Path) -> str:
    """Return the address of the `server_class` server under `root_directory`, starting it if needed.

    It outlives the caller, until some process calls `stop_shared_servers`.
    """
    directory = root_directory.resolve() / server_class.__name__.lower()
    root_directory.mkdir(parents=True, exist_ok=True)
    with directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if running_server := _find_running_server(directory):
            return running_server["address"]
        server = server_class(directory).start()
        server_info = {"pid": server.process.pid, "address": server.address}
        (directory / "running.json").write_text(json.dumps(server_info))
        return server.address


def stop_shared_servers(root_directory: Path) -> None:
    """Kill the servers that `ensure_shared_server` started under `root_directory`, and delete their data."""
    for server_class in (Kafka, Redis):
        directory = root_directory.resolve() / server_class.__name__.lower()
        if running_server := _find_running_server(directory):
            os.kill(running_server["pid"], signal.SIGKILL)
            while _find_running_server(directory):
                time.sleep(0.02)
        shutil.rmtree(directory, ignore_errors=True)
