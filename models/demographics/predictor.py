"""One attribute, age group or gender, predicted for a changing population by any of the methods."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from models.arrays import ensure_capacity
from models.demographics.arrays import NO_NODES, iter_node_chunks, union_nodes
from models.demographics.learned import LearnedMethod
from models.demographics.paper import PaperMethod
from models.demographics.population import UNKNOWN_CLASS, AttributedGraph, PredictionBasis
from models.demographics.topology import UNREACHED, SeedDistance

METHODS = ("learned", "ml", "svm", "rdif", "ml+rdif")

# Weights are refitted after this many changes per label, or per node. A refit visits every node, so this
# keeps its amortised cost proportional to the number of changes.
_REFIT_LABELS = 0.05
_REFIT_NEIGHBOURHOODS = 0.25
_REFIT_FEATURES = 1.0


@dataclass(frozen=True)
class ClassPredictions:
    """Per node, `probabilities` (nodes, classes), NaN without a prediction, and a `PredictionBasis`."""

    probabilities: np.ndarray
    basis: np.ndarray

    @property
    def classes(self) -> np.ndarray:
        """The most probable class, or `UNKNOWN_CLASS`."""
        return np.where(self.basis == PredictionBasis.NONE, UNKNOWN_CLASS, self.probabilities.argmax(axis=1))


class AttributePredictor:
    """Classifies the nodes of `population` into `class_count` classes by `method`, one of `METHODS`."""

    def __init__(self, population: AttributedGraph, class_count: int, method: str = "learned") -> None:
        if method not in METHODS:
            raise ValueError(f"unknown method {method!r}: choose from {', '.join(METHODS)}")
        self.labels = np.zeros(0, np.int8)
        self._seed_distance = SeedDistance(population.graph, self.labels)
        self._population, self._class_count, self._method_name = population, class_count, method
        self._method: LearnedMethod | PaperMethod | None = None
        self._relabelled_nodes = NO_NODES
        self.label_count = 0
        self._drift = 0.0
        self.affected_nodes = NO_NODES
        """The nodes whose prediction the last `fit` or `partial_fit` may have changed."""

    def fit(self, labels: np.ndarray) -> Self:
        """Learn from the whole population and `labels` (nodes,), each a class index or `UNKNOWN_CLASS`."""
        return self.resume(labels, {}, NO_NODES)

    def resume(self, labels: np.ndarray, weights: Mapping[str, np.ndarray], nodes: np.ndarray) -> Self:
        """Like `fit`, but keep the `weights` that `export_weights` returned, perhaps for an older population.

        If there are any, only `nodes` may be predicted afterwards.
        """
        self.labels, self.label_count = np.zeros(0, np.int8), 0
        self.set_labels(np.arange(len(labels)), labels)
        self._relabelled_nodes, self.affected_nodes = NO_NODES, self._build_method(weights, nodes)
        return self

    def export_weights(self) -> dict[str, np.ndarray]:
        """Return what was learned, by name. Its size does not depend on the population."""
        return self._method.export_weights() if self._method else {}

    def set_labels(self, nodes: np.ndarray, labels: np.ndarray) -> None:
        """Set `labels` at distinct `nodes` for the next `partial_fit`. `UNKNOWN_CLASS` removes a label."""
        self._ensure_nodes(int(nodes.max(initial=-1)) + 1)
        previous_labels = self.labels[nodes]
        self._relabelled_nodes = union_nodes(self._relabelled_nodes, nodes[previous_labels != labels])
        self.label_count += int(np.count_nonzero(labels >= 0) - np.count_nonzero(previous_labels >= 0))
        self.labels[nodes] = labels

    def partial_fit(
        self, changed_nodes: np.ndarray = NO_NODES, feature_changed_nodes: np.ndarray = NO_NODES
    ) -> Self:
        """Apply pending `set_labels` calls and the population's changes, and set `affected_nodes`.

        `changed_nodes` is the result of `DynamicGraph.update_edges`, and `feature_changed_nodes` that of
        `AttributedGraph.set_features`.
        """
        self._ensure_nodes(0)
        node_count = self._population.graph.node_count
        self._drift += len(self._relabelled_nodes) / (_REFIT_LABELS * max(self.label_count, 1))
        self._drift += (
            len(changed_nodes) / _REFIT_NEIGHBOURHOODS + len(feature_changed_nodes) / _REFIT_FEATURES
        ) / max(node_count, 1)
        changed_nodes, self._relabelled_nodes = union_nodes(changed_nodes, self._relabelled_nodes), NO_NODES
        if self._method is None:
            self.affected_nodes = self._build_method({}, NO_NODES) if self.label_count else NO_NODES
        elif self._drift >= 1:
            self.affected_nodes = self._build_method({}, NO_NODES)
        else:
            distance_changed_nodes = self._seed_distance.update_distances(changed_nodes, self.labels)
            self.affected_nodes = union_nodes(
                self._method.apply_changes(self.labels, changed_nodes, feature_changed_nodes),
                distance_changed_nodes,
            )
        return self

    def predict(self, nodes: np.ndarray) -> ClassPredictions:
        """Predict each of `nodes` from its label; else from the graph; else, for a client, from features."""
        predictions = ClassPredictions(
            np.full((len(nodes), self._class_count), np.nan), np.zeros(len(nodes), np.int8)
        )
        if self._method is None:
            return predictions

        def assign_rows(rows: np.ndarray, probabilities: np.ndarray, basis: PredictionBasis) -> None:
            predictions.probabilities[rows], predictions.basis[rows] = probabilities, basis

        labels = self.labels[nodes]
        assign_rows(labels >= 0, np.eye(self._class_count)[labels[labels >= 0]], PredictionBasis.LABEL)
        for rows in iter_node_chunks(np.flatnonzero(labels < 0)):
            is_reached, probabilities = self._method.predict_from_graph(nodes[rows], self._seed_distance)
            assign_rows(rows[is_reached], probabilities, PredictionBasis.GRAPH)
            fallback_rows = rows[~is_reached & self._population.is_client[nodes[rows]]]
            if len(fallback_rows) and (model := self._method.feature_model.get_model()):
                assign_rows(
                    fallback_rows,
                    model.predict(self._population.features[nodes[fallback_rows]]),
                    PredictionBasis.FEATURES,
                )
        return predictions

    def get_seed_distances(self, nodes: np.ndarray) -> np.ndarray:
        """Return the hops from each of `nodes` to the nearest seed, or `UNREACHED`."""
        return self._seed_distance.hops[nodes] if self._method else np.full(len(nodes), UNREACHED)

    def _ensure_nodes(self, node_count: int) -> None:
        self._population.ensure_nodes(node_count)
        self.labels = ensure_capacity(self.labels, self._population.graph.node_count, UNKNOWN_CLASS)

    def _build_method(self, weights: Mapping[str, np.ndarray], nodes: np.ndarray) -> np.ndarray:
        graph = self._population.graph
        self._drift, self._method, self._seed_distance = 0.0, None, SeedDistance(graph, self.labels)
        if self.label_count and self._method_name == "learned":
            self._method = method = LearnedMethod(self._population, self.labels, self._class_count, weights)
            if weights:
                method.import_weights(self.labels, weights, nodes)
            else:
                method.fit_weights(self.labels, self._seed_distance)
        elif self.label_count:
            self._method = PaperMethod(
                self._population, self.labels, self._class_count, self._method_name, weights
            )
        return graph.nodes
