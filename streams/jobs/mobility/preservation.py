"""Stores the deferred mobility tables before their records expire.

An ingest or a backlog can move the window by more than `DEFERRAL_MARGIN_DAYS` between runs of the models.
"""

from celltide.layout import mobility
from celltide.namespace import Namespace
from celltide.progress import track_progress
from celltide.store import Transaction
from streams.jobs.mobility.bundles import DEFERRED_GROUP, list_bundles, read_reference_version
from streams.jobs.mobility.cell_locations import list_stored_geographies
from streams.jobs.mobility.plan import BatchWriter, Plan, plan_periods
from streams.jobs.mobility.weights import read_survey_version
from streams.storage.stream_time_tracker import read_window


def preserve_deferred_tables(namespace: Namespace, first_day: int) -> None:
    """Store the deferred tables of `namespace` that read a local day before `first_day`.

    It skips the periods whose other tables are not stored, so it does nothing where the models never run.
    """
    bundles = [bundle for bundle in list_bundles(namespace, first_day) if bundle.group == DEFERRED_GROUP]
    counts_ids = {bundle.id: bundle._replace(group="counts").id for bundle in bundles}
    infos = mobility.read_bundle_infos(namespace, [*counts_ids, *counts_ids.values()])
    versions = read_reference_version(namespace), read_survey_version(namespace)
    periods = plan_periods(
        bundles,
        lambda bundle: (
            counts_ids[bundle.id] in infos and not bundle.is_stored_as(infos.get(bundle.id), versions)
        ),
    )
    if not periods:
        return
    plan = Plan(periods, list_stored_geographies(namespace), *versions)
    shard_ids = track_progress(range(namespace.settings.shards), "Storing mobility tables", "shards")
    shards = [dict(plan.summarize_shard(namespace, shard_id)) for shard_id in shard_ids]
    plan.write_bundles(
        namespace,
        lambda index: [shard[index] for shard in shards],
        read_window(namespace).first_day,
        BatchWriter(namespace, Transaction()),
    )
