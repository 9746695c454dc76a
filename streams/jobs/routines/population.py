"""Residents, workers and home-to-work flows per area, by age, gender and routine, corrected for bias."""

from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from celltide.layout import demographics, routines, subscriber_rows
from celltide.layout.geographies import list_geography_names
from celltide.namespace import Namespace
from celltide.privacy import disclosure
from celltide.privacy.population_release import COUNT_SCHEMA, revise_counts
from celltide.store import Transaction
from models.routines.bias import BiasCorrection
from streams.jobs.feature import ShardJob
from streams.jobs.routines.survey import build_bias_table, compute_likelihoods, fit_correction
from streams.jobs.shard_context import Arrays, MergeContext, ShardContext, read_saved_state
from streams.sources.reference_tables.survey import Survey
from streams.storage import reference_tables

LOCATION_COLUMNS = {
    "residents": {"home": "area"},
    "workers": {"work": "area"},
    "flows": {"home": "home", "work": "work"},
}
# An exact count of suppressed subscribers would disclose the small remainders that suppression protects.
SUPPRESSED_ROUNDING_STEP = 100


class PopulationJob(ShardJob):
    """Reads the results of the routines and demographics jobs, so it counts no opted-out subscriber.

    A shard saves the attributes of each subscriber with a home, without pseudonyms. The merge counts them,
    and suppresses last.
    """

    interval_s = 300.0

    def get_model_version(self) -> Any:
        return reference_tables.read_table_versions(
            self.namespace
        ), self.namespace.settings.demographics_method

    def refresh_shard(self, shard: ShardContext, transaction: Transaction) -> dict[str, Any] | None:
        namespace = self.namespace
        if shard.can_defer:
            shard.has_deferred = True
            return None
        if (saved_routines := read_saved_state(namespace, "routines", shard.shard_id)) is None:
            return None
        has_home = saved_routines["home"] >= 0
        subscribers = saved_routines["subscribers"][has_home]
        state = {name: saved_routines[name][has_home] for name in ("home", "work", "group")}
        predictions = demographics.read_rows(namespace, subscribers)
        state |= {name: predictions[name]["answer"] for name in demographics.CLASSES}
        if self._survey:
            rows = subscriber_rows.read_rows(namespace, routines.KEY, subscribers, routines.get_row_dtype())
            state["likelihoods"] = compute_likelihoods(self._survey, rows)
        return {} if shard.save_state_if_changed(state) else None

    @cached_property
    def _survey(self) -> Survey | None:
        return _read_survey(self.namespace)

    def merge(self, shards: MergeContext, transaction: Transaction) -> dict[str, Any]:
        states = list(shards.iter_states())
        names = set.intersection(*map(set, states)) if states else ()
        attributes = {name: np.concatenate([state.pop(name) for state in states]) for name in names}
        cell_names = routines.read_cell_names(self.namespace)
        geographies = _map_cells_to_geographies(self.namespace, cell_names)
        areas = [*geographies["grid"]["areas"], None]
        cell_areas = [areas[index] for index in geographies["grid"]["cell_areas"]] or [None] * len(cell_names)
        counts, bias = count_population(self.namespace, attributes, cell_areas)
        tables, suppressed_counts = suppress_counts(counts)
        tables["bias"] = bias
        routines.write_population(self.namespace, transaction, tables, suppressed_counts)
        self._write_release(transaction, counts, bias, len(attributes.get("home", ())))
        routines.write_cell_areas(self.namespace, transaction, geographies)
        return {name: len(rows) for name, rows in tables.items()}

    def _write_release(
        self, transaction: Transaction, counts: pl.DataFrame, bias: list[dict], total: int
    ) -> None:
        """Revise the aggregate scope's tables by `counts` and `bias`, which cover `total` subscribers."""
        stored_counts, inputs = routines.read_population_release(self.namespace)
        survey_version = reference_tables.read_table_versions(self.namespace).get("survey") if bias else None
        has_new_survey = survey_version != inputs.get("survey")
        previous_counts = pl.read_ipc(stored_counts) if stored_counts else counts.clear()
        released_counts = revise_counts(previous_counts, counts, has_new_survey)
        tables = suppress_counts(released_counts)[0]
        if not inputs or has_new_survey or abs(total - inputs["total"]) > disclosure.SUPPRESSION_THRESHOLD:
            tables["bias"], inputs = bias, {"survey": survey_version, "total": total}
        payload = released_counts.write_ipc(None, compression="zstd").getvalue()
        routines.write_population_release(self.namespace, transaction, tables, payload, inputs)


def _map_cells_to_geographies(namespace: Namespace, cell_names: list[str]) -> dict[str, dict[str, list]]:
    """Return the areas of `cell_names` in every geography, so that a segment query needs no geometry."""
    from streams.views.geography import load_geography

    geographies = (load_geography(namespace, name, cell_names) for name in list_geography_names(namespace))
    return {
        geography.name: {
            "areas": geography.area_names,
            "cell_areas": geography.get_cell_areas().tolist() if cell_names and geography.area_names else [],
        }
        for geography in geographies
    }


def _read_survey(namespace: Namespace) -> Survey | None:
    table = reference_tables.read_table(namespace, "survey")
    return None if table is None else Survey.from_table(table)


def count_population(
    namespace: Namespace, attributes: Arrays, cell_areas: list[str | None]
) -> tuple[pl.DataFrame, list[dict]]:
    """Return the unsuppressed rows of the population tables of `namespace`, and the table ``bias``.

    `attributes` holds all shards' saved arrays, whose cells index `cell_areas`, the grid's area names.
    The rows have the columns of `COUNT_SCHEMA`, and with a survey the estimates.
    """
    if not disclosure.is_disclosable(len(attributes.get("home", ()))):
        return pl.DataFrame(schema=COUNT_SCHEMA), []
    correction, bias = None, []
    if "likelihoods" in attributes and (survey := _read_survey(namespace)):
        correction = fit_correction(survey, attributes["likelihoods"])
        bias = build_bias_table(survey, correction)
    area = pl.Series([*cell_areas, None], dtype=pl.String)
    subscribers = pl.DataFrame(
        {
            "home": area.gather(attributes["home"]),
            "work": area.gather(attributes["work"]),
            disclosure.TOTAL_BREAKDOWN: disclosure.TOTAL_BREAKDOWN,
            **{
                name: pl.Series([*classes, None]).gather(attributes[name])
                for name, classes in demographics.CLASSES.items()
            },
            "routine": pl.Series(routines.GROUPS).gather(attributes["group"]),
        }
    ).with_row_index("row")
    counts = pl.concat(
        _count_subscribers(subscribers, table, by, correction)
        for table in LOCATION_COLUMNS
        for by in (disclosure.TOTAL_BREAKDOWN, "age", "gender", "routine")
    )
    return counts, bias


def suppress_counts(counts: pl.DataFrame) -> tuple[dict[str, list[dict]], dict[str, int]]:
    """Return the disclosable rows of `counts` by table, and how many subscribers are in no row of each.

    `routines.read_population_table` lists the columns.
    """
    tables = {}
    columns = (counts[name].to_numpy() for name in ("home", "work", "by", "group", "subscribers"))
    mask = pl.Series(disclosure.compute_population_disclosure_mask(*columns))
    published = counts.filter(mask).sort("home", "work", "by", "group")
    for table, names in LOCATION_COLUMNS.items():
        table_rows = published.filter(pl.col("table") == table).drop("table", *{"home", "work"} - set(names))
        tables[table] = table_rows.rename(names).to_dicts()
    return tables, _count_suppressed(counts.with_columns(is_disclosable=mask))


def _count_suppressed(counts: pl.DataFrame) -> dict[str, int]:
    subscribers = pl.col("subscribers")
    sums = (
        counts.filter(by=disclosure.TOTAL_BREAKDOWN)
        .group_by("table")
        .agg(subscribers.sum(), suppressed=subscribers.filter(~pl.col("is_disclosable")).sum())
    )
    return {
        table: suppressed // SUPPRESSED_ROUNDING_STEP * SUPPRESSED_ROUNDING_STEP
        for table, total, suppressed in sums.sort("table").rows()
        if disclosure.is_disclosable(total)
    }


def _count_subscribers(
    subscribers: pl.DataFrame, table: str, by: str, correction: BiasCorrection | None
) -> pl.DataFrame:
    locations = list(LOCATION_COLUMNS[table])
    if by != disclosure.TOTAL_BREAKDOWN:  # most flows are small, and a small total suppresses its breakdowns
        subscribers = subscribers.filter(pl.len().over(locations) > disclosure.SUPPRESSION_THRESHOLD)
    grouped = subscribers.drop_nulls([*locations, by]).group_by(*locations, group=by).agg("row")
    counts = grouped.select(
        table=pl.lit(table),
        **{
            location: pl.col(location) if location in locations else pl.lit("")
            for location in ("home", "work")
        },
        by=pl.lit(by),
        group="group",
        subscribers=pl.col("row").list.len(),
    ).head(len(grouped))
    if correction is None:
        return counts
    members = grouped["row"].explode().drop_nulls().to_numpy()
    row = np.repeat(np.arange(len(counts)), counts["subscribers"].to_numpy())
    count, margin = correction.estimate_counts(members, row, len(counts))
    estimates = {"corrected": count, "lower": np.maximum(count - margin, 0), "upper": count + margin}
    return counts.with_columns(
        pl.Series(name, values.round(1), pl.Float64) for name, values in estimates.items()
    )
