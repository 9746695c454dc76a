"""Chronos-2, MSTL and LightGBM on one thread: `python -m benchmarks.peers.with_forecasters PEER TASK OUTPUT`.

TASK is a `.npz` file that `benchmarks.forecast_peers` writes. OUTPUT gets the 10%, 50% and 90% quantiles,
of shape (cases, horizon, 3), and the CPU time without imports or the loading of weights.
"""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

QUANTILES = [0.1, 0.5, 0.9]
TRAINING_ROW_COUNT = 150_000

Task = dict[str, Any]


def iter_contexts(task: Task) -> Iterator[np.ndarray]:
    for origin, area in zip(task["origins"], task["areas"], strict=True):
        yield task["values"][max(origin + 1 - task["context"], 0) : origin + 1, area]


def load_chronos() -> Callable[[Task], np.ndarray]:
    import torch
    from chronos import Chronos2Pipeline

    torch.set_num_threads(1)
    pipeline = Chronos2Pipeline.from_pretrained("amazon/chronos-2", device_map="cpu")

    def predict_quantiles(task: Task) -> np.ndarray:
        contexts, results = list(iter_contexts(task)), []
        for start in range(0, len(contexts), 4):
            results += pipeline.predict_quantiles(
                contexts[start : start + 4], prediction_length=int(task["horizon"]), quantile_levels=QUANTILES
            )[0]
        return np.stack([result[0].numpy() for result in results])

    return predict_quantiles


def load_mstl() -> Callable[[Task], np.ndarray]:
    from statsforecast.models import MSTL

    def predict_quantiles(task: Task) -> np.ndarray:
        day = int(task["day"])
        # Interpolating the smoothers between every few rows is ten times faster, with the same forecasts.
        jumps = {"trend_jump": day // 6, "low_pass_jump": day // 6}
        model, results = MSTL(season_length=[day, 7 * day], stl_kwargs=jumps), []
        for context in iter_contexts(task):
            forecast = model.forecast(context.astype(np.float64), int(task["horizon"]), level=[80])
            results.append(np.column_stack([forecast[name] for name in ("lo-80", "mean", "hi-80")]))
        return np.stack(results)

    return predict_quantiles


def build_lag_features(
    task: Task, origins: np.ndarray, areas: np.ndarray, horizons: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return features (rows, features) in log space, and the log of each row's seasonal reference."""
    day, targets = int(task["day"]), origins + horizons
    logs = np.log1p(task["values"])
    sums = np.cumsum(logs, axis=0, dtype=np.float64)
    network = logs.mean(axis=1)

    def get_mean(last: np.ndarray, width: int) -> np.ndarray:
        return (sums[last, areas] - sums[last - width, areas]) / width

    last_day = targets - day * -(-horizons // day)
    reference = get_mean(np.minimum(targets - 7 * day + 1, origins), 3)
    levels = [logs[origins - lag, areas] for lag in range(3)]
    levels += [get_mean(origins, width) for width in (6, day, 6 * day)]
    levels += [get_mean(np.minimum(last_day + 1, origins) - days * day, 3) for days in (0, 1, 2, 5)]
    changes = [get_mean(origins, width) - get_mean(origins - 7 * day, width) for width in (1, 3, 12, day)]
    changes += [network[origins] - network[origins - 7 * day], network[origins] - network[origins - 1]]
    calendar = [horizons, targets % day, targets // day % 7, areas]
    return np.column_stack([*(level - reference for level in levels), *changes, *calendar]), reference


def load_lightgbm() -> Callable[[Task], np.ndarray]:
    import lightgbm

    def predict_quantiles(task: Task) -> np.ndarray:
        """Train one model for all areas and horizons for each quantile, on the rows before any origin."""
        rng, horizon, case_count = np.random.default_rng(0), int(task["horizon"]), len(task["origins"])
        horizons = np.exp(rng.uniform(0, np.log(horizon + 1), TRAINING_ROW_COUNT)).astype(int)
        origins = rng.integers(8 * task["day"], task["origins"].min() + 1 - horizons)
        areas = rng.integers(task["values"].shape[1], size=TRAINING_ROW_COUNT)
        features, reference = build_lag_features(task, origins, areas, horizons)
        training = lightgbm.Dataset(features, np.log1p(task["values"][origins + horizons, areas]) - reference)
        features, reference = build_lag_features(
            task,
            task["origins"].repeat(horizon),
            task["areas"].repeat(horizon),
            np.tile(np.arange(horizon) + 1, case_count),
        )
        parameters = {"objective": "quantile", "num_threads": 1, "verbose": -1}
        logs = [lightgbm.train(parameters | {"alpha": q}, training, 200).predict(features) for q in QUANTILES]
        return np.sort(np.expm1(np.column_stack(logs) + reference[:, None])).reshape(case_count, horizon, 3)

    return predict_quantiles


def main(peer: str, task_path: str, output_path: str) -> None:
    predict_quantiles = {"Chronos-2": load_chronos, "MSTL": load_mstl, "LightGBM": load_lightgbm}[peer]()
    task, started_at = dict(np.load(task_path)), time.process_time()
    quantiles = predict_quantiles(task)
    np.savez(output_path, quantiles=quantiles, cpu_s=time.process_time() - started_at)


if __name__ == "__main__":
    main(*sys.argv[1:])
