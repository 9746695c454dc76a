"""A server process on loopback."""

import shutil
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

HOST = "127.0.0.1"
START_TIMEOUT_S = 180


class ServerError(RuntimeError):
    """A server could not be fetched or started."""


def find_free_ports(count: int) -> list[int]:
    """Return `count` distinct loopback ports on which nothing listens now."""
    listeners = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def find_executable(name: str, package: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise ServerError(f"{name} is not on PATH. On Debian or Ubuntu: apt-get install {package}")
    return path


def run_command(command: Sequence[str], purpose: str, directory: Path) -> None:
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if result.returncode:
        raise ServerError(f"Could not {purpose}:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")


class ServerProcess(ABC):
    """One server process, whose configuration, data and log are in `directory`."""

    ready_line: str
    address: str
    process: subprocess.Popen[bytes]

    def __init__(self, directory: Path, settings: Mapping[str, object]) -> None:
        self.directory = Path(directory).resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.settings = dict(settings)
        self.log_path = self.directory / "server.log"

    @abstractmethod
    def prepare_command(self) -> list[str]:
        """Write out `settings` and return the command that runs the server."""

    def start(self) -> Self:
        """Start the server, on its earlier data if any, and wait until it answers."""
        command = self.prepare_command()
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.ready_line not in (log := self.log_path.read_text(errors="replace")):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise ServerError(f"{type(self).__name__} did not start:\n{log[-3000:]}")
            time.sleep(0.02)

    def stop(self) -> None:
        """Shut down gracefully, flushing whatever the server persists."""
        self.process.terminate()
        self.process.wait()

    def kill(self) -> None:
        """End the process at once, as a crash would."""
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()
