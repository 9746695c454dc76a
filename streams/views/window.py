"""The root view of the jobs that read the shards themselves."""

from celltide.namespace import Namespace
from streams.storage.stream_time_tracker import read_window


class WindowView:
    """The retention window of `namespace`. It reads no changelog, so `follower` needs no saved position."""

    def __init__(self, namespace: Namespace, follower: str | None = None) -> None:
        self._namespace = namespace
        self.sync()

    def sync(self) -> None:
        """Read the current window."""
        self.window = read_window(self._namespace)
