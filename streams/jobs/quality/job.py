"""The job that stores each day's feed quality for `status`."""

from typing import Any

from celltide.layout import quality
from celltide.layout.ledger import read_counters
from celltide.store import Transaction
from streams.jobs.feature import ShardJob
from streams.jobs.quality.daily_stats import build_daily_quality
from streams.jobs.quality.event_stats import update_shard_stats
from streams.jobs.shard_context import MergeContext, ShardContext
from streams.storage.stream_time_tracker import read_window


class QualityJob(ShardJob):
    """Saves each shard's statistics by day, so it reads only the days that have changed."""

    interval_s = 120.0

    def get_input_version(self) -> Any:
        # Rejections, duplicates and grid totals change no shard's rows.
        return read_counters(self.namespace), read_window(self.namespace).to_dict()

    def refresh_shard(self, shard: ShardContext, transaction: Transaction) -> dict[str, Any]:
        shard.save_state_if_changed(update_shard_stats(shard.data, shard.saved_state))
        return {}

    def merge(self, shards: MergeContext, transaction: Transaction) -> None:
        quality.replace_days(
            self.namespace, transaction, build_daily_quality(self.namespace, shards.iter_states())
        )
