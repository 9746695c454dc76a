"""Fetching jars through Maven and executables from conda-forge, into the user's cache."""

import fcntl
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .process import (
    ServerError,
    find_executable,
    run_command,
)

# By executable. Debian has no SeaweedFS, and its Redis is older.
CONDA_PACKAGES = {"redis-server": "redis-server>=8", "weed": "seaweedfs>=4"}
CONDA_CLIENTS = ("micromamba", "mamba", "conda")
POM_TEMPLATE = """<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>celltide</groupId><artifactId>jars</artifactId><version>1</version>
  <dependencies>{}</dependencies>
</project>
"""
DEPENDENCY_TEMPLATE = (
    "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
)


def get_cache_directory() -> Path:
    """Return the directory that caches downloads across runs and checkouts."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "celltide"


def ensure_jars(label: str, artifacts: Sequence[str]) -> Path:
    """Return the cache directory `label`, into which Maven fetches `artifacts` (group:name:version)."""
    cache_directory = get_cache_directory()
    jar_directory = cache_directory / label
    cache_directory.mkdir(parents=True, exist_ok=True)
    with (cache_directory / "fetch.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jar_directory.exists():
            print(f"Fetching {label} through Maven, once", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=cache_directory) as name:
                temporary_directory = Path(name)
                dependencies = "".join(
                    DEPENDENCY_TEMPLATE.format(*artifact.split(":")) for artifact in artifacts
                )
                (temporary_directory / "pom.xml").write_text(POM_TEMPLATE.format(dependencies))
                goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
                maven = [
                    find_executable("mvn", "maven"),
                    "--batch-mode",
                    "--quiet",
                    goal,
                    "-DoutputDirectory=jars",
                ]
                run_command(maven, f"fetch {label}", temporary_directory)
                (temporary_directory / "jars").rename(jar_directory)
    return jar_directory


def ensure_conda_executable(name: str) -> str:
    """Return the path of `name`, one of `CONDA_PACKAGES`, which is installed into the cache on first use.

    Without a conda client, return the executable on PATH.
    """
    prefix = get_cache_directory() / f"conda-{name}"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            client = next(filter(None, map(shutil.which, CONDA_CLIENTS)), None)
            if client is None:
                if path := shutil.which(name):
                    return path
                raise ServerError(f"{name} is not on PATH. Install it, or micromamba, which can fetch it.")
            print(f"Fetching {CONDA_PACKAGES[name]} from conda-forge, once", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)  # an interrupted installation
            options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
            command = [client, "create", *options, "--prefix", str(prefix), CONDA_PACKAGES[name]]
            run_command(command, f"fetch {name}", prefix.parent)
            (prefix / "installed").touch()
    return str(prefix / "bin" / name)
