"""Routines on Foursquare's New York check-ins (Yang, Zhang, Zheng and Yu), beside the usual rules.

    python -m benchmarks.foursquare DIRECTORY

`benchmarks.check_ins` lists the files in DIRECTORY, and defines the split and the labels. Home and work are
scored on the held-out people. No answer counts as wrong. Location prediction is a
mean over five seeds, for the 193 people of the weekly sample.
"""

import calendar
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import check_ins
from benchmarks.check_ins import WEEKEND_DAYS
from models.routines.evaluation import (
    Sightings,
    apply_hour_rules,
    find_most_frequent_cells,
    score_location_prediction,
)
from models.routines.home_work import RoleNetwork, infer_home_work
from models.routines.profiles import get_location_cells

SEEDS = range(5)
TARGET_LEAD = 0.05
NIGHT_HOURS = ((19, 7), (20, 8), (21, 7), (22, 6), (0, 6))
SHORT_WINDOW_DAYS = 30


def print_scores(title: str, runs: list[dict[str, float]]) -> None:
    means = {method: np.mean([run[method] for run in runs]) for method in runs[0]}
    model_mean, spread = means.pop("routines"), [run["routines"] for run in runs]
    hourly_baseline = means.pop("most visited at that hour", None)
    others = ", ".join(f"{method} {accuracy:.3f}" for method, accuracy in means.items())
    verdict = "met" if model_mean > max(means.values()) else "MISSED"
    print(f"  {title}: {model_mean:.3f} ({min(spread):.3f} to {max(spread):.3f});", end=" ")
    print(f"goal: over {others}: {verdict}")
    if hourly_baseline is not None:
        print(f"    for comparison, most visited at that hour: {hourly_baseline:.3f}")


def apply_rules(sightings: Sightings) -> dict[str, dict[str, np.ndarray]]:
    """Return by role and by rule each person's cell."""
    is_working_day = ~np.isin(sightings.day % 7, WEEKEND_DAYS)
    rules = {
        "home": {"most days": find_most_frequent_cells(sightings)},
        "work": {
            f"most working days, {start}-{end}": find_most_frequent_cells(
                sightings.select_rows(is_working_day & (sightings.hour >= start) & (sightings.hour < end))
            )
            for start, end in ((0, 24), (8, 19), (9, 17))
        },
    }
    for start, end in NIGHT_HOURS:
        home, work = apply_hour_rules(sightings, WEEKEND_DAYS, start or 24, end)
        rules["home"][f"most nights, {start}-{end}"] = home
        rules["work"][f"most working days, 9-17, other than the home by nights {start}-{end}"] = work
        rules["work"][f"most working days, other than the home by nights {start}-{end}"] = (
            find_most_frequent_cells(
                sightings.select_rows(is_working_day & (sightings.cell != home[sightings.subscriber]))
            )
        )
    return rules


def measure_home_work(rows: pl.DataFrame, networks: Sequence[RoleNetwork | None] = (None,)) -> None:
    """Score the people in `rows`, each by the entry of `networks` at their id modulo its length."""
    sightings = check_ins.build_sightings(rows)
    visits, rules = sightings.to_visits(), apply_rules(sightings)
    fold = rows["person"].unique().sort().to_numpy() % len(networks)
    results = [infer_home_work(visits, WEEKEND_DAYS, network) for network in networks]
    cells = get_location_cells(visits, np.choose(fold, [result.location for result in results]))
    confidence = np.choose(fold, [result.confidence for result in results])
    for role_index, (role, categories) in enumerate(check_ins.LABEL_CATEGORIES.items()):
        labels = check_ins.find_labels(rows, categories)
        is_labelled = labels >= 0
        labels, predicted = labels[is_labelled], cells[role_index, is_labelled]
        rule = max(rules[role], key=lambda name: np.sum(rules[role][name][is_labelled] == labels))
        is_correct, is_rule_correct = predicted == labels, rules[role][rule][is_labelled] == labels
        lead = is_correct.astype(int) - is_rule_correct
        is_present = predicted >= 0
        print(
            f"  {role}, {len(labels)} people: {is_correct.mean():.3f}; best rule {is_rule_correct.mean():.3f}"
            f" ({rule})\n    lead {lead.mean():.3f}, standard error {lead.std() / len(lead) ** 0.5:.3f};"
            f" goal: {TARGET_LEAD}: {'met' if lead.mean() >= TARGET_LEAD else 'MISSED'}"
            f"\n    no result {1 - is_present.mean():.3f};"
            f" given the other role {np.mean(cells[1 - role_index, is_labelled] == labels):.3f};"
            f" results' mean confidence {confidence[role_index, is_labelled][is_present].mean():.2f},"
            f" accuracy {is_correct[is_present].mean():.2f}"
        )


def measure_location_prediction(rows: pl.DataFrame) -> None:
    weekday = pl.col("day").replace_strict(list(calendar.day_name), range(7))
    rows = rows.with_columns(
        subscriber=pl.col("label").rank("dense").cast(pl.Int64) - 1, day=pl.col("tid") * 7 + weekday
    )
    sightings, is_test = check_ins.build_sightings(rows), rows["test"].to_numpy()
    train, test = sightings.select_rows(~is_test), sightings.select_rows(is_test)
    print_scores("held-out location", [score_location_prediction(train, test, seed) for seed in SEEDS])


def main(directory: Path) -> None:
    rows = check_ins.read_check_ins(directory, is_held_out=True)
    for name, cell in check_ins.CELL_IDS.items():
        print(f"{name}, ten months")
        measure_location_prediction(check_ins.read_weekly_sample(directory).with_columns(cell=cell))
        measure_home_work(rows.with_columns(cell=cell))
        print(f"{name}, the first {SHORT_WINDOW_DAYS} days")
        first_days = rows.filter(pl.col("day") <= SHORT_WINDOW_DAYS)
        subscriber = pl.col("person").rank("dense").cast(pl.Int64) - 1
        measure_home_work(first_days.with_columns(cell=cell, subscriber=subscriber))


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
