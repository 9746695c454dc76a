"""Every method scored on the user's own held-out labels, as tables for the terminal and the report."""

from dataclasses import dataclass

import numpy as np

from celltide.layout.demographics import CLASSES, METHODS
from celltide.namespace import Namespace
from celltide.progress import track_progress
from models.demographics.evaluation import (
    PPS_SHARES,
    ClassificationScore,
    compute_topology_bands,
    format_band_name,
    mask_validation_labels,
    score_method,
)
from models.demographics.population import AttributedGraph
from streams.jobs.demographics.labels import get_stream_date, read_labels
from streams.jobs.demographics.subscriber_graph import read_subscriber_graph
from streams.storage.stream_time_tracker import read_window

MIN_LABELS = 20
_Q_NAMES = ("q=1", "q=1/2", "q=1/4", "q=1/8")
_MEASURE_TITLES = {"seeds": "seeds among contacts", "distance": "distance to seeds", "degree": "degree"}


@dataclass(frozen=True)
class AccuracyTable:
    title: str
    header: list[str]
    rows: list[list[str | int | float]]

    def to_dict(self) -> dict:
        """Return the table as `evaluate demographics --json` prints it."""
        return {"title": self.title, "header": self.header, "rows": self.rows}


class DemographicsEvaluation:
    """For `age` or `gender`: 70% of the labels are seeds and training rows, and the rest are scored."""

    def __init__(self, population: AttributedGraph, name: str, labels: np.ndarray) -> None:
        self.attribute, self.seeds = name, mask_validation_labels(labels)
        self.scores: dict[str, ClassificationScore] = {
            method: score_method(population, self.seeds, labels, len(CLASSES[name]), method)
            for method in ("majority", *METHODS)
        }
        self.held_out_nodes = self.scores["majority"].nodes
        self._bands = compute_topology_bands(population, self.seeds, self.held_out_nodes)

    def tabulate_by_method(self) -> AccuracyTable:
        """Return the paper's table of accuracy after PPS, with plain accuracy and the other metrics."""
        extra_columns = ["balanced", "calibration error", *(["AUC"] if self.attribute == "gender" else [])]
        rows: list[list[str | int | float]] = []
        for method, result in self.scores.items():
            # The majority baseline has no ranking, so its accuracy is the same on any share.
            pps_accuracies = [
                result.accuracy if method == "majority" else result.compute_pps_accuracy(q)
                for q in PPS_SHARES
            ]
            measures = [result.balanced_accuracy, result.calibration_error]
            measures += [result.auc] if self.attribute == "gender" else []
            rows.append([method, result.accuracy, *pps_accuracies, *measures])
        title = f"{self.attribute.capitalize()}: accuracy on {len(self.held_out_nodes):,} held-out labels"
        return AccuracyTable(title, ["method", "likeliest", *_Q_NAMES, *extra_columns], rows)

    def tabulate_breakdowns(self, min_label_count: int = 1) -> list[AccuracyTable]:
        """Return accuracy by true class and by topological band, for groups of `min_label_count` or more."""
        truth = self.scores["majority"].true_classes
        tables = [
            self._tabulate_breakdown(
                "true class", truth, dict(enumerate(CLASSES[self.attribute])), min_label_count
            )
        ]
        for measure, bands in self._bands.items():
            names = {
                lower_bound: format_band_name(measure, lower_bound)
                for lower_bound in np.unique(bands).tolist()
            }
            tables.append(self._tabulate_breakdown(_MEASURE_TITLES[measure], bands, names, min_label_count))
        return tables

    def tabulate_by_degree_and_distance(self, method: str) -> AccuracyTable:
        """Return the accuracy of `method` for each pair of a degree band and a distance band."""
        is_correct, degree, distance = (
            self.scores[method].is_correct,
            self._bands["degree"],
            self._bands["distance"],
        )
        columns = np.unique(distance).tolist()
        rows: list[list[str | int | float]] = []
        for lower_bound in np.unique(degree).tolist():
            cells = [is_correct[(degree == lower_bound) & (distance == hops)] for hops in columns]
            rows.append(
                [
                    format_band_name("degree", lower_bound),
                    *(float(c.mean()) if len(c) else np.nan for c in cells),
                ]
            )
        header = ["degree", *(format_band_name("distance", hops) for hops in columns)]
        return AccuracyTable(
            f"{self.attribute.capitalize()}: {method} by degree and distance to seeds", header, rows
        )

    def _tabulate_breakdown(
        self, title: str, groups: np.ndarray, names: dict[int, str], min_label_count: int
    ) -> AccuracyTable:
        accuracy_by_method = {
            method: result.compute_accuracy_by_group(groups) for method, result in self.scores.items()
        }
        rows: list[list[str | int | float]] = [
            [names[group], count, *(by_group[group][1] for by_group in accuracy_by_method.values())]
            for group, (count, _) in accuracy_by_method["majority"].items()
            if count >= min_label_count
        ]
        return AccuracyTable(
            f"{self.attribute.capitalize()}: accuracy by {title}",
            [title, "labels", *accuracy_by_method],
            rows,
        )


class DemographicsDataset:
    """The subscribers of `namespace` with an event in the window, and their labels by node."""

    def __init__(self, namespace: Namespace) -> None:
        pseudonyms, _, self.population = read_subscriber_graph(namespace)
        labels = read_labels(namespace, get_stream_date(namespace, read_window(namespace)))
        self.labels = labels.select_subscribers(pseudonyms)

    def evaluate_attributes(self) -> list[DemographicsEvaluation]:
        """Return an evaluation for each attribute with at least `MIN_LABELS` labels."""
        return [
            DemographicsEvaluation(self.population, name, labels)
            for name, labels in track_progress(self.labels.classes.items(), "Scoring", "attributes")
            if (labels >= 0).sum() >= MIN_LABELS
        ]
