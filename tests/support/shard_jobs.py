"""Running chosen shard jobs in process."""

import secrets

from celltide.layout import job_errors
from celltide.layout.leases import build_service_lease
from celltide.layout.model_summaries import read_model_summaries
from celltide.store import Transaction
from streams.jobs.registry import SHARD_JOBS, group_into_stages
from streams.runtime.scheduler.shard_runner import ShardJobRunner, run_stage


def run_shard_jobs(namespace, *names, cold=False, may_defer=False):
    """Run the jobs `names`. Return the last one's summary, or None if it published nothing."""
    lease, request = build_service_lease(namespace), secrets.token_hex(8)
    lease.take_over(transaction := Transaction())
    transaction.delete_fields(namespace.build_key("models"), names)
    namespace.store.commit(transaction)
    for stage in group_into_stages({name: SHARD_JOBS[name] for name in names}):
        runners = [ShardJobRunner(namespace, name, is_live=False) for name in stage]
        run_stage(runners, range(namespace.settings.shards), lease, request, cold, may_defer)
    assert job_errors.read_errors(namespace) == {}
    return read_model_summaries(namespace).get(names[-1])
