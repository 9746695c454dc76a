"""The command line: one module for each command, loaded only when it runs."""

from streams.cli.app import main

__all__ = ["main"]
