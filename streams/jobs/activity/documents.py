"""The models' results as the JSON and arrays that `celltide.layout.activity` describes."""

from itertools import compress
from typing import Any

import numpy as np
import orjson
import polars as pl

from celltide.layout import activity as layout
from celltide.records import CHANNELS, SLOTS_PER_DAY
from celltide.store import Transaction
from models.activity.chain import WINDOW_NAMES
from models.activity.distribution import ForecastDistribution
from models.activity.local_time import HORIZON_MINUTES, HORIZON_SLOTS
from models.activity.tracker import HorizonForecasts, LevelTracker
from streams.jobs.activity.model_set import ActivityModelSet, scale_curve
from streams.jobs.activity.series import ActivitySeries

MAX_UNKNOWN_CELLS = 100
_LEVEL_NAMES = pl.Series([*layout.LEVELS, None])  # index -1 picks the null


def write_forecasts(
    transaction: Transaction,
    models: ActivityModelSet,
    slots: range,
    horizons: dict[str, ForecastDistribution],
    subscribers: dict[str, np.ndarray],
    status: dict[str, Any],
) -> None:
    """Make `transaction` write the documents of `models`, which have learned `slots`, and `status`.

    By geography, `horizons` has the activity at the nine fixed horizons, and `subscribers` the origin's.
    """
    series, origin, zoning = models.hierarchy.bottom.series, slots[-1], models.zoning
    namespace, channel_mask = series.namespace, series.areas.channel_mask
    local_slots = series.get_local_slots(origin, origin + 1 + HORIZON_SLOTS[-1])
    forecasts = models.grid_levels.predict(horizons["grid"], local_slots)
    area_documents = _encode_forecasts(
        series, origin, series.area_names, models.grid_levels, forecasts, subscribers["grid"], channel_mask
    )
    layout.write_area_forecasts(namespace, transaction, area_documents)
    if models.zone_levels and zoning:
        zone_means = scale_curve(horizons["zone"], 1 / zoning.membership.sum(axis=0))
        zone_documents = _encode_forecasts(
            series,
            origin,
            zoning.zone_names,
            models.zone_levels,
            models.zone_levels.predict(zone_means, local_slots),
            subscribers["zone"],
            zoning.membership.T @ channel_mask.astype(float) > 0,
        )
        layout.write_zone_forecasts(namespace, transaction, zone_documents)
    summary = status | {
        "origin_slot": origin,
        "first_slot": slots[-layout.RETAINED_SLOT_COUNT :].start,
        "stream_time": series.calendar.format_time(series.view.window.stream_time),
        "levels": namespace.settings.levels,
        "channels": models.hierarchy.bottom.channels,
        "horizon_minutes": HORIZON_MINUTES,
        "windows": WINDOW_NAMES,
        "mapped": bool((series.areas.map_indices >= 0).any()),
        "unknown_cells": series.areas.unknown_cells[:MAX_UNKNOWN_CELLS],
        "accuracy": summarize_accuracy(models.grid_levels),
    }
    layout.write_summary(
        namespace, transaction, summary, forecasts.level, forecasts.expected, subscribers["grid"]
    )


def _encode_forecasts(
    series: ActivitySeries,
    origin: int,
    names: list[str],
    models: LevelTracker,
    forecasts: HorizonForecasts,
    subscribers: np.ndarray,
    channel_mask: np.ndarray,
) -> dict[str, bytes]:
    """Return a JSON forecast from `models` for each of `names`, at the slot `origin` of `series`.

    `forecasts` has shape (horizons, names), and `subscribers` has shape (names,). `channel_mask` (names,
    channels) marks the channels summed into the activity. Polars encodes the documents, because building a
    dict for each would take most of a second.
    """
    masks, mask_indices = np.unique(channel_mask, axis=0, return_inverse=True)
    chain = models.chain
    future_local_slots = series.get_local_slots(origin + 1, origin + 1 + SLOTS_PER_DAY)
    low, _, high = forecasts.probabilities.astype(np.float64).round(4)
    high = np.minimum(high, (1 - low).round(4))
    horizon = np.tile(np.arange(len(HORIZON_SLOTS)), len(names))
    by_horizon = pl.DataFrame(
        {
            "horizon_minutes": np.array(HORIZON_MINUTES)[horizon],
            "time": pl.Series(
                [layout.format_slot_time(series.namespace, origin + h) for h in HORIZON_SLOTS.tolist()]
            )[horizon],
            "level": _format_levels(forecasts.level),
            "p_low": low.T.ravel(),
            "p_medium": np.abs(1 - low - high).round(4).T.ravel(),
            "p_high": high.T.ravel(),
            "expected": _round_values(forecasts.expected),
            "lower": _round_values(forecasts.lower),
            "upper": _round_values(forecasts.upper),
        }
    )
    next_level, minutes = chain.predict_next_change()
    thresholds = pl.DataFrame({"low": models.thresholds.low, "high": models.thresholds.high})
    documents = pl.select(
        area=pl.Series(names),
        origin=pl.lit(layout.format_slot_time(series.namespace, origin)),
        stream_time=pl.lit(series.calendar.format_time(series.view.window.stream_time)),
        model=pl.lit(series.namespace.settings.forecaster),
        channels=pl.Series([list(compress(CHANNELS, mask)) for mask in masks]).gather(mask_indices),
        thresholds=thresholds.to_struct(),
        activity=_round_values(models.latest_activity),
        level=_format_levels(chain.current_levels),
        subscribers=pl.Series(subscribers, nan_to_null=True).cast(pl.Int64),
        next_level=_format_levels(next_level),
        next_level_minutes=pl.Series(minutes.round(), nan_to_null=True).cast(pl.Int64),
        within_window=_format_levels(chain.predict(future_local_slots, within_window=True)),
        next_window=_format_levels(chain.predict(future_local_slots, within_window=False)),
        forecasts=by_horizon.to_struct().reshape((-1, len(HORIZON_SLOTS))).arr.to_list(),
    )
    return dict(zip(names, documents.to_struct().struct.json_encode().cast(pl.Binary).to_list(), strict=True))


def _format_levels(levels: np.ndarray) -> pl.Series:
    return _LEVEL_NAMES.gather(levels.T.ravel().astype(np.int64))


def _round_values(values: np.ndarray) -> pl.Series:
    return pl.Series(values.T.ravel(), nan_to_null=True).cast(pl.Float64).round_sig_figs(6).round(9)


def write_map(series: ActivitySeries, transaction: Transaction) -> None:
    """Write the names and shapes of the areas of `series` in `transaction`."""
    wkb_by_area = {}
    bounds, features = np.full((len(series.area_names), 4), np.nan), []
    if series.area_map:
        import shapely

        mapped_areas = np.flatnonzero(series.areas.map_indices >= 0)
        shapes = series.area_map.shapes[series.areas.map_indices[mapped_areas]]
        bounds[mapped_areas] = shapely.bounds(shapes)
        rounded = shapely.to_geojson(
            shapely.orient_polygons(shapely.transform(shapes, lambda xy: xy.round(6)))
        )
        for index, shape, geojson in zip(mapped_areas.tolist(), shapely.to_wkb(shapes), rounded, strict=True):
            properties = {"area": series.area_names[index], "index": index}
            features.append(
                {"type": "Feature", "properties": properties, "geometry": orjson.Fragment(geojson)}
            )
            wkb_by_area[series.area_names[index]] = shape
    layout.replace_areas(
        series.namespace,
        transaction,
        series.area_names,
        series.areas.listed_count,
        features,
        wkb_by_area,
        bounds,
    )


def summarize_accuracy(models: LevelTracker) -> list[dict[str, Any]]:
    """Return the past day's accuracy of `models` and of persistence, with an entry for each horizon."""
    return [
        {"horizon_minutes": minutes, "forecasts": forecast_count}
        | {
            name: round(count / forecast_count, 4) if forecast_count else None
            for name, count in (("success", correct_count), ("persistence", unchanged_count))
        }
        for minutes, (forecast_count, correct_count, unchanged_count) in zip(
            HORIZON_MINUTES, models.sum_accuracy_counts().tolist(), strict=True
        )
    ]
