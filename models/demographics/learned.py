"""The default method: two learned stages over label evidence and calling features.

1. Probabilities for every node, from the labels one and two hops away and its calling features.
2. The prediction, from the labels up to four hops away, the features, and the neighbours' mean of stage 1.

The second stage is the smoothing of Correct and Smooth, with its weight learned. As in belief propagation,
weights between classes are learned too, so that an edge between parent and child is evidence rather than
noise, and a neighbour's message to a seed excludes that seed's own label. Both stages are fitted by
likelihood on leave-one-out inputs, which calibrates them.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from models.arrays import ensure_capacity
from models.blocks import iter_blocks
from models.demographics.arrays import NO_NODES, iter_node_chunks, union_nodes
from models.demographics.averages import NeighbourAverages, create_class_table
from models.demographics.evidence import (
    MAX_HOPS,
    TOLERANCE,
    LabelEvidence,
    SelfContribution,
    compute_self_contribution,
    replace_rows,
)
from models.demographics.features import (
    CalibratedFeatureModel,
    LazyFeatureModel,
    compute_log_features,
    subsample_rows,
)
from models.demographics.population import AttributedGraph
from models.demographics.softmax import SoftmaxClassifier
from models.demographics.topology import SeedDistance
from models.state import export_state, import_state

_FIRST_STAGE_HOPS = 2
_MAX_TRAINING_SEEDS = 50_000
_SEEDS_PER_BLOCK = 512  # bounds the memory of their two-hop neighbourhoods
_WEIGHTS_PREFIX = "/learned"
# Weaker evidence is damped. This is well above the rounding error of subtracting a self-contribution.
_EVIDENCE_EPSILON = np.float32(1e-4)


def _is_near_seed(distance: SeedDistance, nodes: np.ndarray) -> np.ndarray:
    return distance.hops[nodes] <= MAX_HOPS


class LearnedMethod:
    """The state of `AttributePredictor` for the method `learned`. `apply_changes` keeps the weights.

    It needs `fit_weights` or `import_weights` before it predicts.
    """

    STATE_FIELDS = ("_mean_log_features", "_prior", "_first_stage_model", "_second_stage_model")

    def __init__(
        self,
        population: AttributedGraph,
        labels: np.ndarray,
        class_count: int,
        weights: Mapping[str, np.ndarray],
    ) -> None:
        self._population, self._graph, self._class_count = population, population.graph, class_count
        self._labelled_clients = clients = subsample_rows(
            population.find_labelled_clients(labels), _MAX_TRAINING_SEEDS
        )
        self.feature_model = LazyFeatureModel(
            CalibratedFeatureModel(class_count), population, clients, labels[clients], weights
        )
        self._mean_log_features = np.zeros(population.features.shape[1])
        self._evidence = LabelEvidence(self._graph, class_count)
        self._evidence.apply_changes(labels, self._graph.nodes)
        self._first_stage_probabilities = create_class_table(class_count)
        self._contact_averages = NeighbourAverages(self._graph, class_count, TOLERANCE)
        self._prior = np.zeros((class_count, 1), np.float32)
        self._first_stage_model, self._second_stage_model = (
            SoftmaxClassifier(class_count, [2, len(self._mean_log_features)], 2 * hop_count)
            for hop_count in (_FIRST_STAGE_HOPS, MAX_HOPS + 1)
        )

    def import_weights(
        self, labels: np.ndarray, weights: Mapping[str, np.ndarray], nodes: np.ndarray
    ) -> None:
        """Take the `weights` of `export_weights`, and compute from `labels` what predicting `nodes` needs."""
        import_state(self, _WEIGHTS_PREFIX, weights)
        contacts = union_nodes(self._graph.get_edges(nodes)[1])
        self._propagate_first_stage(labels, contacts, union_nodes(nodes))

    def export_weights(self) -> dict[str, np.ndarray]:
        """Return both stages' weights and the feature model's, by name."""
        return export_state(self, _WEIGHTS_PREFIX) | self.feature_model.export_weights()

    def apply_changes(
        self, labels: np.ndarray, changed_nodes: np.ndarray, feature_changed_nodes: np.ndarray
    ) -> np.ndarray:
        """Apply new edges or `labels` at `changed_nodes` and features at `feature_changed_nodes`.

        Returns the nodes whose prediction may have changed.
        """
        recomputed = self._evidence.apply_changes(labels, changed_nodes)
        first_stage_nodes = union_nodes(feature_changed_nodes, *recomputed[:_FIRST_STAGE_HOPS])
        return union_nodes(
            self._propagate_first_stage(labels, first_stage_nodes, changed_nodes),
            feature_changed_nodes,
            *recomputed,
        )

    def predict_from_graph(self, nodes: np.ndarray, distance: SeedDistance) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the `nodes` with a seed `distance` up to `MAX_HOPS`, and their probabilities."""
        is_reached = _is_near_seed(distance, nodes)
        nodes = nodes[is_reached]
        return is_reached, self._second_stage_model.predict(
            self._build_inputs(nodes, self._get_second_stage_evidence(nodes), self._prior)
        )

    def _get_second_stage_evidence(self, nodes: np.ndarray) -> np.ndarray:
        contact_averages = self._contact_averages.values.take(nodes, axis=0).T[None, : self._class_count]
        return np.concatenate([self._evidence.get_evidence(nodes), contact_averages])

    def _propagate_first_stage(
        self, labels: np.ndarray, first_stage_nodes: np.ndarray, changed_nodes: np.ndarray
    ) -> np.ndarray:
        self._first_stage_probabilities = ensure_capacity(
            self._first_stage_probabilities, self._graph.node_count
        )
        deltas = [np.empty(0, np.float32)]
        for nodes in iter_node_chunks(first_stage_nodes):
            probabilities = self._predict_first_stage(
                nodes, labels, self._evidence.get_evidence(nodes, _FIRST_STAGE_HOPS), self._prior
            )
            deltas.append(
                replace_rows(
                    self._first_stage_probabilities,
                    nodes,
                    probabilities * (self._graph.strength[nodes, None] > 0),
                )
            )
        return self._contact_averages.apply_source_changes(
            self._first_stage_probabilities, first_stage_nodes, np.concatenate(deltas), changed_nodes
        )[0]

    def _predict_first_stage(
        self, nodes: np.ndarray, labels: np.ndarray, evidence: np.ndarray, prior: np.ndarray
    ) -> np.ndarray:
        probabilities = self._first_stage_model.predict(self._build_inputs(nodes, evidence, prior))
        seeds = np.flatnonzero(labels[nodes] >= 0)
        probabilities[seeds] = np.eye(self._class_count)[labels[nodes[seeds]]]
        return probabilities

    def _build_inputs(self, nodes: np.ndarray, evidence: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """Return a classifier's input row for each of `nodes`, from `evidence` (hops, classes, nodes).

        For each hop, the class shares minus `prior`, unscaled and scaled by their label count. Then the log
        degree, the client flag, and the log of each calling feature (for non-clients, the labelled clients'
        mean).
        """
        mass = evidence.sum(axis=1, keepdims=True)
        degree = self._graph.degree[nodes].astype(np.float32)
        excess = (evidence - mass * prior) / (mass + _EVIDENCE_EPSILON)
        class_inputs = np.concatenate([excess, excess * np.sqrt(mass * degree)])
        by_class = class_inputs.reshape(2 * len(evidence) * self._class_count, -1)
        is_client = self._population.is_client[nodes]
        features = compute_log_features(self._population.features.take(nodes, axis=0))
        features[~is_client] = self._mean_log_features
        return np.concatenate(
            [by_class.T, np.log1p(degree)[:, None], is_client[:, None], features], axis=1, dtype=np.float32
        )

    def fit_weights(self, labels: np.ndarray, distance: SeedDistance) -> None:
        """Fit both stages to the seeds in `labels`, which are at `distance` from the other nodes."""
        all_nodes = self._graph.nodes
        for clients in iter_node_chunks(self._labelled_clients):
            log_features = compute_log_features(self._population.features[clients])
            self._mean_log_features += log_features.sum(axis=0, dtype=np.float64) / len(
                self._labelled_clients
            )
        seeds = all_nodes[(labels[all_nodes] >= 0) & (self._graph.strength[all_nodes] > 0)]
        class_counts = np.bincount(labels[seeds], minlength=self._class_count).astype(np.float32) + 0.5
        self._prior = class_counts[:, None] / class_counts.sum()
        seeds = subsample_rows(seeds, _MAX_TRAINING_SEEDS)
        unlabelled = all_nodes[(labels[all_nodes] < 0) & _is_near_seed(distance, all_nodes)]
        unlabelled = subsample_rows(unlabelled, _MAX_TRAINING_SEEDS)
        own_labels = np.eye(self._class_count, dtype=np.float32)[:, labels[seeds]]
        # The prior excludes the seed too. Otherwise its class's slightly lower share would leak its label.
        prior = (class_counts[:, None] - own_labels) / (class_counts.sum() - 1)
        contributions = list(self._iter_self_contributions(seeds))
        return_probability = np.concatenate(
            [contribution.return_probability for _, contribution in contributions], axis=1, dtype=np.float32
        )
        evidence = np.maximum(
            self._evidence.get_evidence(seeds) - return_probability[:, None] * own_labels, 0
        )

        def fit_stage(
            model: SoftmaxClassifier,
            seed_evidence: np.ndarray,
            get_evidence: Callable[[np.ndarray], np.ndarray],
        ) -> None:
            unlabelled_inputs = (
                self._build_inputs(nodes, get_evidence(nodes), self._prior)
                for nodes in iter_node_chunks(unlabelled)
            )
            seed_inputs = (
                self._build_inputs(seeds[rows], seed_evidence[..., rows], prior[:, rows])
                for rows, _ in contributions
            )
            model.fit_chunks(seed_inputs, labels[seeds], unlabelled_inputs)

        fit_stage(
            self._first_stage_model,
            evidence[:_FIRST_STAGE_HOPS],
            lambda nodes: self._evidence.get_evidence(nodes, _FIRST_STAGE_HOPS),
        )
        self._propagate_first_stage(labels, self._graph.nodes, self._graph.nodes)
        contact_averages = [
            self._compute_leave_one_out_averages(
                labels, contribution, own_labels[:, seed_indices], prior[:, seed_indices]
            )
            for seed_indices, contribution in contributions
        ]
        evidence = np.concatenate(
            [evidence, np.concatenate(contact_averages, axis=1, dtype=np.float32)[None]]
        )
        fit_stage(self._second_stage_model, evidence, self._get_second_stage_evidence)

    def _iter_self_contributions(self, seeds: np.ndarray) -> Iterator[tuple[np.ndarray, SelfContribution]]:
        for seed_indices in list(iter_blocks(np.arange(len(seeds)), _SEEDS_PER_BLOCK)) or [NO_NODES]:
            yield seed_indices, compute_self_contribution(self._graph, seeds[seed_indices])

    def _compute_leave_one_out_averages(
        self, labels: np.ndarray, contribution: SelfContribution, own_labels: np.ndarray, prior: np.ndarray
    ) -> np.ndarray:
        """Return the neighbours' mean first-stage output (classes, seeds), without the seed's label."""
        evidence = (
            self._evidence.get_evidence(contribution.neighbour, _FIRST_STAGE_HOPS)
            - contribution.reverse_probability[:, None] * own_labels[:, contribution.seed_index]
        )
        probabilities = self._predict_first_stage(
            contribution.neighbour, labels, np.maximum(evidence, 0), prior[:, contribution.seed_index]
        )
        return np.array(
            [
                np.bincount(
                    contribution.seed_index, contribution.step_probability * column, own_labels.shape[1]
                )
                for column in probabilities.T
            ]
        )
