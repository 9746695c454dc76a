"""The backtest on a namespace's own history."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from celltide.errors import InvalidArgumentError, NoDataYet
from celltide.layout import activity as layout
from celltide.progress import count_progress
from celltide.records import SLOT_S, SLOTS_PER_DAY
from models.activity.backtest import MODEL_NAMES, BacktestScores, ScoredPredictions, run_backtest
from models.activity.levels import ThresholdSampler, parse_threshold_rule
from models.activity.local_time import HORIZON_MINUTES, HORIZON_SLOTS
from models.activity.special_days import SpecialDays
from streams.jobs.activity.bottom_series import BottomSeries
from streams.jobs.activity.exports import convert_slots_to_times
from streams.jobs.activity.hierarchy import AreaHierarchy
from streams.jobs.activity.series import ActivitySeries
from streams.jobs.activity.special_days import load_special_days
from streams.outputs.export_writer import ISO_TIME_FORMAT, escape_formulas

# Without --from, the last third of the history is scored, up to the paper's 16 days.
MAX_DEFAULT_ORIGIN_COUNT = 16 * SLOTS_PER_DAY


def select_origins(series: ActivitySeries, start: str | None, stop: str | None) -> range:
    """Return the closed slots of `series` that begin in [`start`, `stop`), which are ISO dates or times."""
    slots = series.slots
    if not slots or not series.area_names:
        raise NoDataYet("There is no activity to forecast: it needs records with cells, or grid totals.")
    last = min(_parse_slot(series, "--to", stop), slots.stop) if stop else slots.stop
    first = (
        _parse_slot(series, "--from", start)
        if start
        else last - min(-(-(last - slots.start) // 3), MAX_DEFAULT_ORIGIN_COUNT)
    )
    origins = range(max(first, slots.start), last)
    if not origins:
        span = " to ".join(
            layout.format_slot_time(series.namespace, slot) for slot in (slots.start, slots.stop)
        )
        raise InvalidArgumentError(
            f"No slot begins at or after --from and before --to. The activity runs from {span}."
        )
    return origins


def _parse_slot(series: ActivitySeries, flag: str, text: str) -> int:
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidArgumentError(
            f"{flag} {text!r} is not a date or time such as 2013-12-01T08:00."
        ) from None
    return -(-int(timestamp.replace(tzinfo=timestamp.tzinfo or series.calendar.zone).timestamp()) // SLOT_S)


class ForecastBacktest:
    """A backtest on `series` from the slots `origins`, in the areas at `area_indices`.

    Thresholds are fitted before the first origin and then fixed, so that all models predict the same levels.
    """

    def __init__(
        self, series: ActivitySeries, origins: range, area_indices: np.ndarray | slice = slice(None)
    ) -> None:
        self._series, self.origins, self._area_indices = series, origins, area_indices
        self.area_names = pl.Series(series.area_names)[area_indices]
        self._channels = series.areas.get_channels()
        training_slots = range(series.slots.start, max(origins.start, series.slots.start + 1))
        sampler = ThresholdSampler(
            parse_threshold_rule(series.namespace.settings.levels), len(training_slots), len(self.area_names)
        )
        for activity in self._iter_activity_blocks(training_slots):
            sampler.add_slots(activity)
        self._thresholds = sampler.fit_thresholds()
        self.scores = BacktestScores(self._thresholds)

    def iter_predictions(self) -> Iterator[ScoredPredictions]:
        """Yield the predictions in batches. `scores` is complete once the iterator is exhausted."""
        series, first = self._series, self._series.slots.start
        slots = range(first, min(self.origins.stop + SLOTS_PER_DAY, series.slots.stop))
        rows = range(self.origins.start - first, self.origins.stop - first)
        local_slots, weekend = (
            series.get_local_slots(first, slots.stop + SLOTS_PER_DAY),
            series.namespace.settings.weekend_days,
        )
        for activity, predictions in run_backtest(
            self._iter_activity_blocks(slots),
            local_slots,
            self._thresholds,
            rows,
            weekend,
            self._load_special_days(),
        ):
            yield from self.scores.add_batch(activity, predictions)
        yield from self.scores.flush()

    def write_predictions(self, path: Path) -> None:
        """Run the backtest and stream its predictions to `path`, since they may not fit in memory."""
        tables = map(self._build_prediction_table, self.iter_predictions())
        with path.open("wb") as file:
            if path.suffix.lower() == ".parquet":
                from pyarrow.parquet import ParquetWriter

                first = next(tables).to_arrow()
                with ParquetWriter(file, first.schema) as writer:
                    writer.write_table(first)
                    for table in tables:
                        writer.write_table(table.to_arrow())
            else:
                for index, table in enumerate(tables):
                    escape_formulas(table).write_csv(
                        file, include_header=not index, datetime_format=ISO_TIME_FORMAT
                    )

    def _build_prediction_table(self, scored: ScoredPredictions) -> pl.DataFrame:
        predictions = scored.predictions
        levels = predictions.levels.transpose(2, 3, 1, 0)
        origin, area, horizon, model = np.indices(levels.shape, np.int32).reshape(4, -1)
        # The baselines predict only a level. With `markov`, the product publishes the default's activity.
        is_baseline = model > MODEL_NAMES.index("markov")
        expected, lower, upper = (
            np.where(is_baseline, np.nan, values[horizon, origin, area])
            for values in (predictions.expected, *predictions.interval)
        )
        table = pl.DataFrame(
            {
                "area": self.area_names.gather(area),
                "origin": self._series.slots.start + predictions.origins[origin],
                "horizon_minutes": np.array(HORIZON_MINUTES)[horizon],
                "model": pl.Series(MODEL_NAMES).gather(model),
                "level": pl.Series(layout.LEVELS).gather(levels.ravel()),
                "expected": expected,
                "lower": lower,
                "upper": upper,
                "actual": scored.actual[horizon, origin, area],
            },
            nan_to_null=True,
        )
        return table.with_columns(origin=convert_slots_to_times(self._series.namespace, pl.col("origin")))

    def build_score_rows(self) -> list[dict[str, object]]:
        """Return a row for each horizon and model. A `changing` target's level differs from its origin's."""
        scores = self.scores

        def round_score(value: float) -> float | None:
            return None if np.isnan(value) else round(float(value), 4)

        return [
            {
                "horizon_minutes": HORIZON_MINUTES[horizon],
                "model": MODEL_NAMES[model],
                "forecasts": int(scores.forecast_counts[0, horizon]),
                "success": round_score(scores.accuracy[0, model, horizon]),
                "brier": round_score(scores.brier_score[0, model, horizon]),
                "changing": int(scores.forecast_counts[1, horizon]),
                "success_changing": round_score(scores.accuracy[1, model, horizon]),
                "brier_changing": round_score(scores.brier_score[1, model, horizon]),
                "coverage_80": round_score(scores.interval_coverage[horizon]) if model == 0 else None,
            }
            for horizon, model in np.ndindex(len(HORIZON_SLOTS), len(MODEL_NAMES))
        ]

    def _load_special_days(self) -> SpecialDays:
        """Return the product's holidays and events, with each event located in the backtest's areas."""
        bottom = BottomSeries(self._series)
        special_days = load_special_days(AreaHierarchy(bottom, None))
        weights = bottom.compute_grid_weights(self._series.get_slot_day(self._series.slots.stop - 1))
        events = tuple(
            event
            if event.areas is None
            else replace(event, areas=np.flatnonzero(weights[event.areas].sum(axis=0)[self._area_indices]))
            for event in special_days.events
        )
        return replace(special_days, events=events)

    def _iter_activity_blocks(self, slots: range) -> Iterator[np.ndarray]:
        with count_progress("Replaying", len(slots), "slots") as set_slot_count:
            slot_count = 0
            for _, activity in self._series.iter_daily_activity(slots, self._channels):
                yield activity[:, self._area_indices]
                set_slot_count(slot_count := slot_count + len(activity))
