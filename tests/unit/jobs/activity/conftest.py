import polars as pl
import pytest

from celltide.namespace import Namespace
from celltide.settings import load_settings
from celltide.store import Transaction
from streams.admin.load import load_table
from streams.jobs.activity.job import ActivityJob
from streams.runtime.ingest.pipeline import ingest_files
from streams.views.activity import ActivityView


class ActivityJobHarness:
    """An embedded store, and the activity job on it."""

    def __init__(self, directory, **settings):
        self.directory, self.file_count = directory, 0
        settings = {"store": str(directory / "store.db"), "timezone": "Europe/Rome", "shards": 2} | settings
        self.namespace, self.job = Namespace.open(load_settings(**settings), create=True), None

    def write_csv(self, table):
        self.file_count += 1
        path = self.directory / f"{self.file_count}.csv"
        pl.DataFrame(table).write_csv(path)
        return path

    def ingest_table(self, table):
        ingest_files(self.namespace, [self.write_csv(table)])

    def load_reference_table(self, name, table):
        load_table(self.namespace, name, [self.write_csv(table)])

    def set_watermark(self, epoch_s):
        transaction = Transaction()
        transaction.set_fields(self.namespace.build_key("clock"), {"closed_until": int(epoch_s)})
        self.namespace.store.commit(transaction)

    def refresh_new_job(self, cold=False, is_live=False, may_defer=False):
        """Start a new job, as `celltide refresh` does, or with `is_live` as a new leader does."""
        self.view = ActivityView(self.namespace, follower="test")
        self.job = ActivityJob(self.namespace, self.view, cold)
        if not is_live:
            self.job.force_refresh(may_defer)
        return self.refresh_current_job()

    def refresh_current_job(self):
        """As the live service does: the same job again."""
        self.view.sync()
        transaction = Transaction()
        summary = self.job.refresh(transaction)
        self.namespace.store.commit(transaction)
        return summary


@pytest.fixture
def create_harness(tmp_path_factory):
    return lambda **settings: ActivityJobHarness(tmp_path_factory.mktemp("harness"), **settings)
