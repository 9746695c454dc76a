"""What must be stored before the window moves on."""

from celltide.layout import mobility
from celltide.namespace import Namespace
from streams.engine.window import RetentionWindow
from streams.storage.stream_time_tracker import read_window


def preserve_expiring_tables(namespace: Namespace, next_window: RetentionWindow) -> None:
    """Store the deferred mobility tables of `namespace` whose records `next_window` expires."""
    if next_window.first_day > read_window(namespace).first_day and mobility.count_bundles(namespace):
        from streams.jobs.mobility.preservation import preserve_deferred_tables

        preserve_deferred_tables(namespace, next_window.first_day)
