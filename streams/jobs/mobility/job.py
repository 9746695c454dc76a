"""Stores the default mobility tables of each closed period, and revises them while it is in the window.

A generation's parameters list the bundles that are out of date, so records of the open day cost nothing here.
Each shard summarizes their periods, and the merge counts and stores them. The summaries of recent periods are
retained, so that a late record there has only its own shard read again.
"""

from collections.abc import Iterator
from typing import Any

from celltide.errors import FencedError, InvalidStateError
from celltide.layout import clock, mobility
from celltide.layout.mobility_summaries import SummaryStore
from celltide.layout.model_state import ModelState
from celltide.layout.shards import read_manifests
from celltide.local_calendar import LocalCalendar
from celltide.records import DAY_S
from celltide.store import Transaction
from streams.jobs.feature import ShardJob
from streams.jobs.mobility.bundles import Bundle, compute_digest, list_bundles, read_reference_version
from streams.jobs.mobility.cell_locations import list_stored_geographies
from streams.jobs.mobility.plan import BatchWriter, Plan, build_period_id, plan_periods
from streams.jobs.mobility.summaries import SUMMARY_FORMAT
from streams.jobs.mobility.weights import read_survey_version
from streams.jobs.shard_context import MergeContext, ShardContext
from streams.storage.snapshot import ShardManifest
from streams.storage.stream_time_tracker import read_window


class RevisionJob(ShardJob):
    """Stores every bundle that is missing or out of date, with weights if there is a survey."""

    # How long after its end a period's summaries are retained. A day's take about 15 bytes a subscriber.
    retention_s = 7 * DAY_S

    def get_model_version(self) -> Any:
        versions = [(bundle.id, bundle.data_version) for bundle in self._list_bundles()]
        return versions, read_reference_version(self.namespace), self._read_survey_version()

    def _read_survey_version(self) -> str | None:
        return read_survey_version(self.namespace)

    def _list_bundles(self) -> list[Bundle]:
        return list_bundles(self.namespace)

    def fit(self, transaction: Transaction, cold: bool) -> dict[str, Any]:
        versions = read_reference_version(self.namespace), self._read_survey_version()
        bundles, min_end_s = self._list_bundles(), clock.read_watermark(self.namespace) - self.retention_s
        infos = mobility.read_bundle_infos(self.namespace, [bundle.id for bundle in bundles])
        periods = plan_periods(
            bundles, lambda bundle: self._is_due(bundle, infos.get(bundle.id), versions, cold)
        )
        return {
            "plan": Plan(periods, list_stored_geographies(self.namespace), *versions),
            "retained": sorted(
                {build_period_id(bundle) for bundle in bundles if bundle.task.period.end_s > min_end_s}
            ),
            "cold": cold,
        }

    def _is_due(self, bundle: Bundle, info: mobility.BundleInfo | None, versions: tuple, cold: bool) -> bool:
        return cold or not bundle.is_stored_as(info, versions)

    def refresh_shard(self, shard: ShardContext, transaction: Transaction) -> dict[str, Any] | None:
        if not shard.is_new_generation or not (plan := _decode_plan(shard.parameters)):
            return None
        namespace, shard_id, summaries = (
            self.namespace,
            shard.shard_id,
            SummaryStore(self.namespace, shard.job_name),
        )
        calendar, periods, versions = LocalCalendar(namespace.settings.timezone), [], []
        # The one in `shard.data` may be older than the plan.
        manifest = ShardManifest.from_json(*read_manifests(namespace, [shard_id]))
        stored_versions = summaries.read_versions([period.id for period in plan.periods], shard_id)
        for period, stored_version in zip(plan.periods, stored_versions, strict=True):
            day_versions = [*map(manifest.day_versions.get, period.task.list_days(calendar))]
            version = compute_digest(
                [SUMMARY_FORMAT, period.task, plan[1:], manifest.purged_count, day_versions]
            )
            if shard.parameters["cold"] or version != stored_version:
                periods.append(period)
                versions.append(version)
        if periods:
            writer = BatchWriter(namespace, transaction)
            for index, summary in plan._replace(periods=periods).summarize_shard(namespace, shard_id):
                batch = writer.reserve_bytes(len(summary))
                summaries.write_summary(batch, periods[index].id, shard_id, versions[index], summary)
            writer.commit()
        return {"first_day": read_window(namespace).first_day, "summaries": len(periods)}

    def merge(self, shards: MergeContext, transaction: Transaction) -> dict[str, Any] | None:
        """Commit the bundles in batches, since a first run's tables are too large for one transaction."""
        if not shards.is_new_generation or not (plan := _decode_plan(shards.parameters)):
            return None
        namespace, summaries = self.namespace, SummaryStore(self.namespace, shards.job_name)
        state, guard = ModelState(namespace, shards.job_name), Transaction()
        state.require_generation(guard, generation := state.read_generation())
        if not generation or generation.parameters != shards.parameters:
            raise FencedError("The mobility job's generation was replaced before its merge.")

        def read_summaries(index: int) -> Iterator[bytes]:
            shard_ids = range(len(shards.summaries))
            payloads = [summaries.read_summary(plan.periods[index].id, shard_id) for shard_id in shard_ids]
            if state.read_generation() != generation:  # whose successor deletes or overwrites them
                raise FencedError("The mobility job's generation was replaced during its merge.")
            if None in payloads:
                raise InvalidStateError(
                    f"The mobility summary {plan.periods[index].id} of shard {payloads.index(None)} is"
                    " missing from the store. Run `celltide refresh --cold`."
                )
            return filter(None, payloads)

        first_day = max(summary["first_day"] for summary in shards.summaries)
        if not self._is_overtaken(plan):
            plan.write_bundles(namespace, read_summaries, first_day, BatchWriter(namespace, guard))
        summaries.delete_other_periods(transaction, shards.parameters["retained"])
        return {"periods": len(plan.periods), "summaries": shards.sum_counts("summaries")}

    def _is_overtaken(self, plan: Plan) -> bool:
        return False


class ClosedDayJob(RevisionJob):
    """Stores the counts of the day that has just closed, unweighted.

    It is a job of its own so that neither a long revision nor its cooldown delays that day.
    """

    interval_s, retention_s = 10.0, 0

    def get_model_version(self) -> Any:
        return LocalCalendar(self.namespace.settings.timezone).get_day(clock.read_watermark(self.namespace))

    def _read_survey_version(self) -> None:
        return None

    def _list_bundles(self) -> list[Bundle]:
        return [bundle for bundle in super()._list_bundles() if bundle[:2] == ("day", "counts")][-1:]

    def _is_due(self, bundle: Bundle, info: mobility.BundleInfo | None, versions: tuple, cold: bool) -> bool:
        return info is None

    def _is_overtaken(self, plan: Plan) -> bool:
        """Return whether the revision job has stored the bundle of `plan` since it was planned."""
        return bool(mobility.read_bundle_infos(self.namespace, [plan.periods[0].bundles[0].id]))


def _decode_plan(parameters: dict[str, Any]) -> Plan | None:
    """Return the plan in a generation's `parameters`, unless it has nothing to store."""
    plan = Plan.from_json(parameters["plan"]) if "plan" in parameters else None
    return plan if plan and plan.periods else None
