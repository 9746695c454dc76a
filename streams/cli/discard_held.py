"""`celltide discard-held`."""

from celltide.namespace import Namespace
from celltide.progress import show_progress
from celltide.settings import Settings


def run_discard_held(settings: Settings) -> None:
    """Delete the held records that `status` shows, if their dates are wrong. Stop the workers first."""
    from streams.admin.held_records import discard_held_records

    namespace = Namespace.open(settings)
    with show_progress("Discarding held records"):
        record_count = discard_held_records(namespace)
    print(f"Discarded {record_count:,} held records.")
