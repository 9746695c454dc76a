"""Closeness on the Copenhagen study's later contact, and what rescoring costs on a simulated city."""

import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl

from celltide.namespace import Namespace
from models.closeness import ranking, weighted_score
from streams.jobs.closeness.evaluation import build_later_contact_dataset, evaluate_later_contact
from streams.jobs.closeness.ratings import RatedEdges
from streams.runtime.ingest.pipeline import ingest_files
from streams.simulator.city import START, City, format_phone_number
from streams.views.edge_details import EdgeDetailView
from streams.views.graph import GraphView
from tests.support import copenhagen, engine_harness
from tests.support.shard_jobs import run_shard_jobs

TARGET_HELD_OUT_AUC = 0.811  # of release 0.1.0, with texts
SUBSCRIBER_COUNT, DAY_COUNT, ROUND_COUNT = 100_000, 4, 5
CHANGED_FRACTION, TARGET_COST_RATIO = 0.01, 0.03


def cross_validate(edges: RatedEdges) -> float:
    """Return the AUC on `edges` of weights fitted on other people, from equal ones: ten folds, ten times."""
    pairs, runs = ranking.find_ordered_pairs(edges.subscriber, edges.rating), []
    for seed in range(10):
        fold = np.random.default_rng(seed).integers(10, size=edges.subscriber.max() + 1)[edges.subscriber]
        score, uniform_weights = np.zeros(len(fold)), np.full(len(weighted_score.FEATURE_NAMES), 0.2)
        for held_out in (fold == fold_index for fold_index in range(10)):
            train = edges.select_rows(~held_out)
            model = weighted_score.WeightedScoreModel(uniform_weights, precision=5)
            model.fit(train.features, train.subscriber, train.rating)
            score[held_out] = model.predict(edges.features[held_out])
        runs.append(ranking.compute_pairwise_accuracy(score, pairs))
    return float(np.mean(runs))


def measure_accuracy(data_directory: Path, directory: Path, with_texts: bool) -> None:
    namespace = copenhagen.ingest_study(data_directory, directory, with_texts)
    graph_view = GraphView(namespace, EdgeDetailView)
    result = evaluate_later_contact(namespace, graph_view)
    auc = {row["model"]: row["auc"] for row in result.model_scores}
    feed = "calls and texts" if with_texts else "calls only"
    print(f"Copenhagen, {feed}, later contact: {result.subscriber_count} people, {result.pair_count} pairs")
    print("\n".join(f"  {name:<18}{value:.3f}" for name, value in auc.items()))
    is_met = auc["default"] >= max(auc.values())
    print(f"  goal: default ahead of all: {'met' if is_met else 'MISSED'}")

    # The default weights were chosen on these very pairs, so also fit them anew, on other people.
    held_out_auc = cross_validate(build_later_contact_dataset(namespace, graph_view)[0])
    print(f"  the same features, weights fitted on other people (ten folds, ten times): {held_out_auc:.3f}")
    target_auc = TARGET_HELD_OUT_AUC if with_texts else auc["call count"]
    print(f"  goal: at least {target_auc:.3f}: {'met' if held_out_auc >= target_auc else 'MISSED'}")


def time_refresh(namespace: Namespace, cold: bool) -> np.ndarray:
    """Return the CPU and wall seconds of both closeness passes on `namespace`, from scratch if `cold`."""
    started_at = np.array([time.process_time(), time.perf_counter()])
    run_shard_jobs(namespace, "contacts", "closeness", cold=cold)
    return [time.process_time(), time.perf_counter()] - started_at


def measure_rescoring(directory: Path) -> None:
    end = START + timedelta(days=DAY_COUNT)
    City(SUBSCRIBER_COUNT).records(START, end).filter(pl.col("kind") != "data").write_parquet(
        directory / "city.parquet"
    )
    namespace = engine_harness.create_namespace(directory / "city.db")
    ingest_files(namespace, [directory / "city.parquet"])
    stream, rng = engine_harness.StreamHarness(namespace), np.random.default_rng(0)
    full, partial = [], []
    for round_index in range(ROUND_COUNT):
        full.append(time_refresh(namespace, cold=True))
        changed_subscribers = rng.choice(
            SUBSCRIBER_COUNT, int(CHANGED_FRACTION * SUBSCRIBER_COUNT), replace=False
        )
        pairs = (
            pl.select(format_phone_number(pl.lit(pl.Series(changed_subscribers)))).to_numpy().reshape(-1, 2)
        )
        time_s = int(end.timestamp()) - engine_harness.START_S - 600 + round_index
        stream.apply_records([engine_harness.make_record(time_s, *pair) for pair in pairs]).commit()
        partial.append(time_refresh(namespace, cold=False))
    edge_count = GraphView(namespace).edge_counts.any(axis=1).sum() // 2
    full_s, partial_s = np.median(full, axis=0), np.median(partial, axis=0)
    print(f"Rescoring {SUBSCRIBER_COUNT:,} simulated subscribers with {edge_count:,} edges, with commit")
    for name, total_s, changed_s in zip(("CPU", "wall"), full_s, partial_s, strict=True):
        verdict = "met" if changed_s <= TARGET_COST_RATIO * total_s else "MISSED"
        print(
            f"  {name}: all {total_s:.2f} s; {CHANGED_FRACTION:.0%} changed"
            f" {1000 * changed_s:.1f} ms,"
            f" {changed_s / total_s:.1%} of it; goal: at most {TARGET_COST_RATIO:.0%}: {verdict}"
        )


def main() -> None:
    data_directory = Path(os.environ.get("CELLTIDE_DATA", "../shared/data"))
    with tempfile.TemporaryDirectory() as directory:
        if (data_directory / "copenhagen").is_dir():
            for with_texts in (True, False):
                measure_accuracy(data_directory, Path(tempfile.mkdtemp(dir=directory)), with_texts)
        else:
            print(f"Copenhagen is skipped: it is not in {data_directory}. Set CELLTIDE_DATA.")
        measure_rescoring(Path(directory))


if __name__ == "__main__":
    main()
