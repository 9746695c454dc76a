"""The shards' summaries from which the mobility tables are counted. They are part of a job's model state.

The hash ``model_state:JOB:summary:PERIOD`` holds each shard's summary of one period under the shard's id, and
a digest of its input under ``version:ID``.
"""

from collections.abc import Collection, Sequence

from celltide.layout.keyspace import Keyspace
from celltide.layout.model_state import KEY_PREFIX
from celltide.store import Transaction


class SummaryStore:
    """The summaries of the job `job_name` in `keyspace`. A `period_id` is any text that names a period."""

    def __init__(self, keyspace: Keyspace, job_name: str) -> None:
        self._store, self._prefix = keyspace.store, keyspace.build_key(f"{KEY_PREFIX}{job_name}:summary:")

    def read_versions(self, period_ids: Sequence[str], shard_id: int) -> list[str]:
        """Return the version of the summary of `shard_id` for each of `period_ids`, or "" for none."""
        field = b"version:%d" % shard_id
        replies = self._store.read([(self._prefix + period_id, [field]) for period_id in period_ids])
        return [reply.get(field, b"").decode() for reply in replies]

    def read_summary(self, period_id: str, shard_id: int) -> bytes | None:
        """Return the summary of `shard_id` for `period_id`, if there is one."""
        return self._store.get(self._prefix + period_id, str(shard_id))

    def write_summary(
        self, transaction: Transaction, period_id: str, shard_id: int, version: str, summary: bytes
    ) -> None:
        """Make `transaction` store `summary` at `version`, for `period_id` and `shard_id`."""
        transaction.set_fields(self._prefix + period_id, {shard_id: summary, f"version:{shard_id}": version})

    def delete_other_periods(self, transaction: Transaction, period_ids: Collection[str]) -> None:
        """Make `transaction` delete the summaries of every period that is not in `period_ids`."""
        for key in self._store.list_keys(self._prefix):
            if key.removeprefix(self._prefix) not in period_ids:
                transaction.delete_key(key)
