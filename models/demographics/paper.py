"""The paper's methods: a feature model (ML), reaction-diffusion (RDif), and RDif started from ML."""

from collections.abc import Mapping

import numpy as np

from models.demographics.arrays import iter_node_chunks, union_nodes
from models.demographics.diffusion import ReactionDiffusion
from models.demographics.features import LazyFeatureModel, PaperFeatureModel
from models.demographics.population import AttributedGraph
from models.demographics.topology import UNREACHED, SeedDistance


class PaperMethod:
    """The state of `AttributePredictor` for the methods `ml`, `svm`, `rdif` and `ml+rdif`."""

    def __init__(
        self,
        population: AttributedGraph,
        labels: np.ndarray,
        class_count: int,
        method_name: str,
        weights: Mapping[str, np.ndarray],
    ) -> None:
        self._population, self._class_count, self._is_combined = (
            population,
            class_count,
            method_name == "ml+rdif",
        )
        labelled_clients = population.find_labelled_clients(labels)
        training_data = population, labelled_clients, labels[labelled_clients]
        # Diffusion alone may never need it, and the grid search is the slow part.
        self.feature_model = LazyFeatureModel(
            PaperFeatureModel(class_count, method_name == "svm"), *training_data, weights
        )
        self._diffusion = ReactionDiffusion(population.graph, class_count) if "rdif" in method_name else None
        self.apply_changes(labels, population.graph.nodes, population.graph.nodes)

    def export_weights(self) -> dict[str, np.ndarray]:
        """Return the constructor's `weights`. Diffusion learns none."""
        return self.feature_model.export_weights()

    def apply_changes(
        self, labels: np.ndarray, changed_nodes: np.ndarray, feature_changed_nodes: np.ndarray
    ) -> np.ndarray:
        """Apply new edges or `labels` at `changed_nodes` and features at `feature_changed_nodes`.

        Returns the nodes whose prediction may have changed.
        """
        if self._diffusion is None:
            return union_nodes(changed_nodes, feature_changed_nodes)
        changed_nodes = (
            union_nodes(changed_nodes, feature_changed_nodes) if self._is_combined else changed_nodes
        )
        for nodes in iter_node_chunks(changed_nodes):
            self._diffusion.set_initial_probabilities(
                nodes, self._compute_initial_probabilities(nodes, labels[nodes])
            )
        return union_nodes(self._diffusion.update_solution(changed_nodes), feature_changed_nodes)

    def predict_from_graph(self, nodes: np.ndarray, distance: SeedDistance) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the `nodes` that have a seed `distance`, and those nodes' probabilities."""
        if self._diffusion is None:
            return np.zeros(len(nodes), bool), np.empty((0, self._class_count))
        is_reached = distance.hops[nodes] < UNREACHED
        return is_reached, self._diffusion.predict_proba(nodes[is_reached])

    def _compute_initial_probabilities(self, nodes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        initial = np.where(labels[:, None] >= 0, np.eye(self._class_count)[labels], 1 / self._class_count)
        needs_model = (labels < 0) & self._population.is_client[nodes]
        model = self.feature_model.get_model() if self._is_combined and needs_model.any() else None
        if model:
            initial[needs_model] = model.predict(self._population.features[nodes[needs_model]])
        return initial
