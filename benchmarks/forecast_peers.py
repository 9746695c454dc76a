"""The forecaster beside Chronos-2, MSTL and LightGBM, on the same origins: error, pinball loss and CPU time.

Run: python -m benchmarks.forecast_peers [--lte DIRECTORY] [--dgrn DIRECTORY] [--rounds COUNT]

The Milan block comes from CELLTIDE_DATA. The other files come from GitHub repositories. `--lte` holds
`train_Cell*.csv`, a year of hourly volumes, from VarunKurri/Cellular-Traffic-Prediction-using-LSTM. `--dgrn`
is `data` in suemon-suemon/DGRN-wireless-traffic-forecast. The peers run in their own environment, and their
forecasts are cached by the task's contents.
"""

import argparse
import hashlib
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.peers.runner import REPOSITORY_ROOT, BenchmarkPeer, ensure_interpreter, format_target
from models.activity.curve import slice_curve
from models.activity.distribution import Z_80
from models.activity.forecaster import Forecaster
from models.activity.local_time import HORIZON_MINUTES, HORIZON_SLOTS, SLOTS_PER_DAY
from scripts.servers import get_cache_directory

PEER_NAMES = ("Chronos-2", "MSTL", "LightGBM")
PEER_ENVIRONMENT = BenchmarkPeer(
    "the forecasting peers",
    "with_forecasters",
    ("chronos-forecasting==3.0.0", "statsforecast==2.1.1", "lightgbm==4.7.0"),
    python_version="3.14",
)
QUANTILES = np.array([0.1, 0.5, 0.9])
MILAN_FIRST_SLOT = int(np.datetime64("2013-11-01").astype(int)) * SLOTS_PER_DAY
# The file has no dates. Its daily totals show that it starts on a Sunday.
TAIWAN_FIRST_SLOT = 3 * SLOTS_PER_DAY
ROUND_CASE_COUNT = 150


@dataclass(frozen=True)
class ForecastTask:
    """Forecast `horizon` rows of `values` (rows, areas) from each case, which is an origin and an area.

    A day has `day` rows, and the first row is at `first_local_slot`. Peers see the last `context` rows.
    """

    values: np.ndarray
    first_local_slot: int
    origins: np.ndarray
    areas: np.ndarray
    horizon: int
    day: int
    context: int

    @property
    def actual(self) -> np.ndarray:
        return self.values[self.origins[:, None] + 1 + np.arange(self.horizon), self.areas[:, None]]


@dataclass(frozen=True)
class TaskForecasts:
    """`point` (cases, horizon) and `quantiles` (cases, horizon, 3), made in `cpu_s` seconds."""

    point: np.ndarray
    quantiles: np.ndarray
    cpu_s: float


def build_day_ahead_task(values: np.ndarray, first_local_slot: int, round_index: int) -> ForecastTask:
    """Return origins spread over the 22nd to 29th days of `values` (slots, areas). The areas take turns.

    Each `round_index`, from 0 to 6, gives other origins and areas.
    """
    origins = np.linspace(21 * SLOTS_PER_DAY, 29 * SLOTS_PER_DAY - 1, ROUND_CASE_COUNT).astype(int)
    origins = np.minimum(origins + 2 * round_index % 7, origins[-1])
    stride = 7 if values.shape[1] % 7 else 8
    areas = (stride * np.arange(ROUND_CASE_COUNT) + 6 * round_index) % values.shape[1]
    return ForecastTask(values, first_local_slot, origins, areas, SLOTS_PER_DAY, SLOTS_PER_DAY, len(values))


def load_milan_block(data_directory: Path) -> np.ndarray:
    """Return the activity (slots, 25 squares) in `data_directory`, from `MILAN_FIRST_SLOT` on."""
    return np.loadtxt(data_directory / "milan/block_25_squares.csv", np.float32, delimiter=",")


def load_taiwan_roads(directory: Path) -> np.ndarray:
    """Return the counts (slots, 21 roads) in `directory`, from `TAIWAN_FIRST_SLOT` on."""
    five_minute_counts = np.loadtxt(directory / "taiwan_grid_data.csv", np.float32, delimiter=",")
    return five_minute_counts[::2] + five_minute_counts[1::2]


def load_lte_task(paths: list[Path]) -> ForecastTask:
    """Return a week-ahead forecast of each cell in `paths` every eight days, after twelve weeks."""
    columns = []
    for path in paths:
        table = pl.read_csv(path).with_columns(pl.col("DateTime").str.to_datetime("%m/%d/%Y %H:%M"))
        table = table.group_by("DateTime").mean().sort("DateTime")
        hours = table["DateTime"].dt.epoch("s").to_numpy() // 3600
        columns.append(np.interp(np.arange(hours[0], hours[-1] + 1), hours, table["Traffic"].to_numpy()))
    values, context = np.column_stack(columns).astype(np.float32), 12 * 168
    origins = np.arange(context - 1, len(values) - 168, 8 * 24)
    areas = np.tile(np.arange(len(paths)), len(origins))
    return ForecastTask(values, 6 * int(hours[0]), origins.repeat(len(paths)), areas, 168, 24, context)


def run_celltide(task: ForecastTask) -> TaskForecasts:
    """Feed `task`'s rows to one online forecaster. An hourly row is repeated in each of its six slots."""
    repeats, started_at = SLOTS_PER_DAY // task.day, time.process_time()
    activity = task.values.repeat(repeats, axis=0)
    local_slots, model, stop = (
        task.first_local_slot + np.arange(len(activity)),
        Forecaster(activity.shape[1]),
        0,
    )
    results = np.empty((len(task.origins), task.horizon, 4))
    for origin in np.unique(task.origins):
        start, stop = stop, (origin + 1) * repeats
        model.partial_fit(activity[start:stop], local_slots[start:stop])
        cases = task.origins == origin
        curve = model.predict_curve(local_slots[stop : stop + task.horizon * repeats])
        curve = slice_curve(curve, areas=task.areas[cases])
        values = np.stack([curve.mean, *map(curve.compute_quantile, (-Z_80, 0, Z_80))]).T
        results[cases] = values.reshape(-1, task.horizon, repeats, 4).mean(axis=2)
    return TaskForecasts(results[..., 0], results[..., 1:], time.process_time() - started_at)


def run_peer(name: str, task: ForecastTask) -> TaskForecasts:
    """Return the forecasts of the peer `name` for `task`, from the cache if they are there."""
    source = (REPOSITORY_ROOT / "benchmarks/peers/with_forecasters.py").read_bytes()
    arrays = [np.asarray(value).tobytes() for value in vars(task).values()]
    digest = hashlib.sha256(b"".join([*arrays, source])).hexdigest()[:16]
    directory = get_cache_directory() / "peer_forecasts" / digest
    output_path = directory / f"{name}.npz"
    if not output_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        np.savez(directory / "task.npz", **vars(task))
        command = [ensure_interpreter(PEER_ENVIRONMENT), "-m", "benchmarks.peers.with_forecasters"]
        subprocess.run([*command, name, directory / "task.npz", output_path], cwd=REPOSITORY_ROOT, check=True)
    output = np.load(output_path)
    return TaskForecasts(output["quantiles"][..., 1], output["quantiles"], float(output["cpu_s"]))


def compute_losses(task: ForecastTask, forecasts: TaskForecasts) -> dict[str, np.ndarray]:
    """Return losses of shape (cases, horizon), in percent of each area's mean, and the interval's hits."""
    actual, scale = task.actual, task.values.mean(axis=0)[task.areas, None] / 100
    error = actual[..., None] - forecasts.quantiles
    return {
        "MAE": np.abs(actual - forecasts.point) / scale,
        "Pinball": np.maximum(QUANTILES * error, (QUANTILES - 1) * error).mean(axis=2) / scale,
        "Coverage": 100.0 * ((error[..., 0] >= 0) & (error[..., 2] <= 0)),
    }


def run_models(task: ForecastTask) -> dict[str, TaskForecasts]:
    return {"Celltide": run_celltide(task)} | {name: run_peer(name, task) for name in PEER_NAMES}


def report_day_ahead(title: str, tasks: list[ForecastTask]) -> None:
    """Print the losses of all `tasks` by horizon. A column pools the slots since the previous column's."""
    runs, band_starts = [run_models(task) for task in tasks], np.r_[0, HORIZON_SLOTS[:-1]]
    losses = [[compute_losses(task, f) for f in run.values()] for task, run in zip(tasks, runs, strict=True)]
    print(f"{title}, {len(tasks) * ROUND_CASE_COUNT} cases, in percent of an area's mean")
    for measure in ("MAE", "Pinball", "Coverage"):
        print(f"{measure + ', up to minute':<24}" + "".join(f"{minutes:>7}" for minutes in HORIZON_MINUTES))
        by_slot = np.hstack([[loss[measure] for loss in by_model] for by_model in losses])
        by_case = np.add.reduceat(by_slot, band_starts, axis=2) / (HORIZON_SLOTS - band_starts)
        table = by_case.mean(axis=1)
        rows = dict(zip(runs[0], table, strict=True))
        if measure != "Coverage":
            differences = by_case[0] - by_case[list(runs[0]).index("Chronos-2")]
            rows["SE against Chronos-2"] = differences.std(axis=0) / np.sqrt(len(differences))
        for name, row in rows.items():
            print(f"  {name:<22}" + "".join(f"{value:>7.2f}" for value in row))
        goal = "75 to 85" if measure == "Coverage" else "the lowest"
        is_met = np.abs(table[0] - 80) <= 5 if measure == "Coverage" else table[0] < table[1:].min(axis=0)
        print(f"  {'goal: ' + goal:<22}" + "".join(f"{'met' if met else 'MISSED':>7}" for met in is_met))
    print(
        "CPU seconds: " + ", ".join(f"{name} {sum(run[name].cpu_s for run in runs):.1f}" for name in runs[0])
    )


def compute_rmse_ratios(task: ForecastTask, forecasts: TaskForecasts) -> np.ndarray:
    """Return each area's RMSE over that of the same hour one week earlier."""
    last_week = task.values[
        task.origins[:, None] - 7 * task.day + 1 + np.arange(task.horizon), task.areas[:, None]
    ]
    model, naive = (
        np.bincount(task.areas, ((task.actual - p) ** 2).sum(axis=1)) for p in (forecasts.point, last_week)
    )
    return np.sqrt(model / naive)


def report_lte(task: ForecastTask) -> None:
    forecasts = run_models(task)
    ratios = {name: compute_rmse_ratios(task, values) for name, values in forecasts.items()}
    print(f"\nLTE cells, a week ahead, {len(task.origins)} cases. RMSE is over that of last week, by cell")
    for name, values in forecasts.items():
        losses = "".join(f"{k} {v.mean():5.2f}   " for k, v in compute_losses(task, values).items())
        errors = f"RMSE {ratios[name].mean():.3f} {ratios[name].round(3)}"
        print(f"  {name:<10}{errors}   {losses}CPU {values.cpu_s:.2f} s")
    ours, chronos = forecasts["Celltide"], forecasts["Chronos-2"]
    print(
        format_target(
            "RMSE over Chronos-2's", ratios["Celltide"].mean() / ratios["Chronos-2"].mean(), 1, at_most=True
        )
    )
    print(format_target("Chronos-2's CPU time over Celltide's", chronos.cpu_s / ours.cpu_s, 100))
    # Celltide's cost for three cells is mostly per call, and Chronos-2's is per series.
    copies = 100
    network = ForecastTask(**vars(task) | {"values": np.tile(task.values, copies)})
    print(
        format_target(
            f"The same, a cell, among {copies} copies of each",
            copies * chronos.cpu_s / run_celltide(network).cpu_s,
            100,
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lte", type=Path, metavar="DIRECTORY")
    parser.add_argument("--dgrn", type=Path, metavar="DIRECTORY")
    parser.add_argument(
        "--rounds", type=int, default=3, help="of Milan's origins; each costs the peers 200 s"
    )
    arguments = parser.parse_args()
    block = load_milan_block(Path(os.environ.get("CELLTIDE_DATA", "../shared/data")))
    report_day_ahead(
        "Milan block",
        [build_day_ahead_task(block, MILAN_FIRST_SLOT, index) for index in range(arguments.rounds)],
    )
    if arguments.dgrn:
        task = build_day_ahead_task(load_taiwan_roads(arguments.dgrn), TAIWAN_FIRST_SLOT, 0)
        report_day_ahead("\nTaiwan's roads", [task])
    if arguments.lte:
        report_lte(load_lte_task(sorted(arguments.lte.rglob("train_Cell*.csv"))))


if __name__ == "__main__":
    main()
