"""The forecaster over holidays, with under a week of history, and for ranges and sums of areas.

Run: python -m benchmarks.forecast_robustness [--barcelona DIRECTORY] [--dgrn DIRECTORY]

Milan comes from CELLTIDE_DATA. `--barcelona` is `dataset` in the GitHub repository
vperifan/Federated-Time-Series-Forecasting, and `--dgrn` is as in `benchmarks.forecast_peers`.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.forecast_peers import (
    MILAN_FIRST_SLOT,
    TAIWAN_FIRST_SLOT,
    build_day_ahead_task,
    load_milan_block,
    load_taiwan_roads,
)
from models.activity.backtest import MODEL_NAMES, BacktestScores, run_backtest
from models.activity.curve import slice_curve, sum_areas
from models.activity.forecaster import Forecaster
from models.activity.levels import fit_thresholds
from models.activity.local_time import HORIZON_MINUTES, SLOTS_PER_DAY
from models.activity.ranges import estimate_peak, estimate_total
from models.activity.special_days import NO_SPECIAL_DAYS, SpecialDays

REPORTED_HORIZONS = [HORIZON_MINUTES.index(minutes) for minutes in (10, 60, 360, 1440)]
ITALY_HOLIDAYS = ("2013-11-01", "2013-12-08", "2013-12-25", "2013-12-26", "2014-01-01")
CATALONIA_HOLIDAYS = ("2018-03-30", "2018-04-02")


def build_special_days(dates: tuple[str, ...]) -> SpecialDays:
    return SpecialDays(frozenset(np.array(dates, "datetime64[D]").astype(int).tolist()))


def score_levels(
    activity: np.ndarray, first_slot: int, origins: range, special_days: SpecialDays = NO_SPECIAL_DAYS
) -> BacktestScores:
    """Backtest `activity` (slots, areas) from `origins`, with each area's terciles before them."""
    thresholds = fit_thresholds("per-area", activity[: origins.start])
    scores, local_slots = BacktestScores(thresholds), first_slot + np.arange(len(activity) + SLOTS_PER_DAY)
    for batch in run_backtest([activity], local_slots, thresholds, origins, special_days=special_days):
        scores.add_batch(*batch)
    scores.flush()
    return scores


def report_levels(
    title: str,
    activity: np.ndarray,
    first_slot: int,
    origins: range,
    special_days: SpecialDays = NO_SPECIAL_DAYS,
) -> None:
    """Print each model's share of right levels, from `score_levels`."""
    scores = score_levels(activity, first_slot, origins, special_days)
    print(f"{title}: 10 min, 1 h, 6 h, 24 h")
    rows = [*zip(MODEL_NAMES, scores.accuracy[0], strict=True), ("80% interval", scores.interval_coverage)]
    for name, row in rows:
        print(f"  {name:<14}" + "".join(f"{value:>7.3f}" for value in row[REPORTED_HORIZONS]))


def report_short_histories(title: str, activity: np.ndarray, first_slot: int) -> None:
    """Print the points by which the default leads the best baseline, on the day after 1 to 6 days of history.

    The histories start on every fourth day of `activity` (slots, areas), and their scores are averaged.
    """
    leads = []
    for length in SLOTS_PER_DAY * np.arange(1, 7):
        starts = range(0, len(activity) - length - 2 * SLOTS_PER_DAY + 1, 4 * SLOTS_PER_DAY)
        origins = range(length, length + SLOTS_PER_DAY)
        accuracies = [
            score_levels(
                activity[start:][: length + 2 * SLOTS_PER_DAY], first_slot + start, origins
            ).accuracy[0]
            for start in starts
        ]
        if accuracies:
            accuracy = np.mean(accuracies, axis=0)[:, REPORTED_HORIZONS]
            leads.append(100 * (accuracy[0] - accuracy[1:].max(axis=0)))
    columns = zip(np.mean(leads, axis=0), np.min(leads, axis=0), strict=True)
    print(f"  {title:<24}" + "".join(f"{mean:>+8.1f} ({worst:+5.1f})" for mean, worst in columns))


def load_station(directory: Path, name: str, column: str) -> tuple[np.ndarray, int]:
    """Return the ten-minute means (slots, 1) of the station `name`'s `column`, and their first slot."""
    table = pl.concat(
        pl.read_csv(
            directory / f"{name}{part}.csv", columns=["time", column], schema_overrides={column: pl.Float64}
        )
        for part in ("", "_test")
    )
    slots = table["time"].str.to_datetime().dt.epoch("s").to_numpy() // 600
    counts = np.bincount(slots - slots[0])
    means = np.bincount(slots - slots[0], table[column].to_numpy()) / np.where(counts, counts, np.nan)
    return means.astype(np.float32)[:, None], int(slots[0])


def report_range_coverage(block: np.ndarray) -> None:
    task, hits = build_day_ahead_task(block, MILAN_FIRST_SLOT, 0), dict[str, list[float]]()
    local_slots, model, stop = MILAN_FIRST_SLOT + np.arange(len(task.values)), Forecaster(25), 0
    for origin in task.origins:
        start, stop = stop, origin + 1
        model.partial_fit(task.values[start:stop], local_slots[start:stop])
        curve, actual = (
            model.predict_curve(local_slots[stop:][:SLOTS_PER_DAY]),
            task.values[stop:][:SLOTS_PER_DAY],
        )
        weights = np.eye(5).repeat(5, axis=0)
        cases = {
            "A slot, summed over five squares": (
                *sum_areas(curve, weights).compute_interval(),
                actual @ weights,
            )
        }
        for name, slots in (
            ("the next hour", slice(6)),
            ("the day's last two hours", slice(-12, None)),
            ("the day", slice(None)),
        ):
            total, peak = estimate_total(slice_curve(curve, slots)), estimate_peak(slice_curve(curve, slots))
            cases[f"Total of {name}"] = total.lower, total.upper, actual[slots].sum(axis=0)
            cases[f"Peak of {name}"] = peak.lower, peak.upper, actual[slots].max(axis=0)
        for name, (lower, upper, values) in cases.items():
            hits.setdefault(name, []).append(np.mean((lower <= values) & (values <= upper)))
    print("Milan block, coverage of 80% intervals (goal: 0.75 to 0.85)")
    for name, shares in hits.items():
        print(f"  {name:<36}{np.mean(shares):.3f}")


def report_curve_cost(activity: np.ndarray, area_count: int) -> None:
    """Print the CPU time from a new slot to the next day's curve, for copies of `activity`'s areas."""
    activity = np.tile(activity[: 2 * SLOTS_PER_DAY + 72], area_count // activity.shape[1])
    local_slots, stop = MILAN_FIRST_SLOT + np.arange(4 * SLOTS_PER_DAY), len(activity) - 1
    model = Forecaster(activity.shape[1]).fit(activity[:stop], local_slots[:stop])
    started_at = time.process_time()
    model.partial_fit(activity[stop:], local_slots[stop : stop + 1])
    model.predict_curve(local_slots[stop + 1 :][:SLOTS_PER_DAY])
    cpu_s = time.process_time() - started_at
    print(f"The next day's curve of {activity.shape[1]:,} areas: {cpu_s:.2f} s of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--barcelona", type=Path, metavar="DIRECTORY")
    parser.add_argument("--dgrn", type=Path, metavar="DIRECTORY")
    parser.add_argument("--areas", type=int, default=10_000, help="for the curve's CPU time")
    arguments, data_directory = parser.parse_args(), Path(os.environ.get("CELLTIDE_DATA", "../shared/data"))
    columns = [
        pl.read_csv(data_directory / f"milan/ts_full_square_{square}.csv")["internet"]
        for square in (4159, 5161)
    ]
    squares, holidays = np.column_stack(columns).astype(np.float32), build_special_days(ITALY_HOLIDAYS)
    for title, first_day, last_day in (
        ("Two Milan squares, 1 to 16 December", 30, 46),
        ("17 to 31 December (goals at 24 h: above persistence; covers 0.75)", 46, 61),
    ):
        report_levels(
            title,
            squares,
            MILAN_FIRST_SLOT,
            range(first_day * SLOTS_PER_DAY, last_day * SLOTS_PER_DAY),
            holidays,
        )
    block = load_milan_block(data_directory)
    report_levels(
        "Milan block, 22 to 29 November",
        block,
        MILAN_FIRST_SLOT,
        range(21 * SLOTS_PER_DAY, 29 * SLOTS_PER_DAY),
    )
    report_range_coverage(block)
    data_sets = {"Two Milan squares": (squares, MILAN_FIRST_SLOT), "Milan block": (block, MILAN_FIRST_SLOT)}
    if arguments.dgrn:
        roads = load_taiwan_roads(arguments.dgrn)
        report_levels("Taiwan's roads", roads, TAIWAN_FIRST_SLOT, range(len(roads) // 2, len(roads)))
        data_sets["Taiwan's roads"] = roads, TAIWAN_FIRST_SLOT
    if arguments.barcelona:
        for name, column, dates in (
            ("PobleSec", "rnti_count", ()),
            ("PobleSec", "down", ()),
            ("LesCorts", "rnti_count", ()),
            ("ElBorn", "rnti_count", ()),
            ("ElBorn", "rnti_count", CATALONIA_HOLIDAYS),
            ("ElBorn", "down", ()),
        ):
            activity, first_slot = data_sets[f"{name}, {column}"] = load_station(
                arguments.barcelona, name, column
            )
            title = f"{name}, {column}{', with holidays' if dates else ''} (goal: near the best baseline)"
            report_levels(
                title,
                activity,
                first_slot,
                range(len(activity) // 2, len(activity)),
                build_special_days(dates),
            )
    print("With 1 to 6 days of history, mean (worst) lead over the best baseline: 10 min, 1 h, 6 h, 24 h")
    for title, data_set in data_sets.items():
        report_short_histories(title, *data_set)
    report_curve_cost(block, arguments.areas)


if __name__ == "__main__":
    main()
