"""Age and gender predictions as rows for the store, for every subscriber or only those that changed."""

from typing import NamedTuple

import numpy as np

from celltide.layout import demographics as layout
from celltide.namespace import Namespace
from models.blocks import iter_blocks
from models.demographics.population import AttributedGraph
from models.demographics.predictor import AttributePredictor
from models.demographics.topology import UNREACHED, SeedDistance, count_seed_neighbours
from streams.engine.key_encoder import mix_bits
from streams.jobs.demographics.labels import DemographicLabels
from streams.jobs.demographics.subscriber_graph import read_subscriber_graph
from streams.jobs.subscriber_digests import compare_digests, compute_digests

# The weights are refitted once the rows updated since the last fit exceed this share of the subscribers.
MAX_UPDATED_SHARE = 0.25

type Arrays = dict[str, np.ndarray]


class PredictionUpdate(NamedTuple):
    """The `rows` to store under `pseudonyms`, the `removed` pseudonyms, and the `state` to resume from.

    If `is_complete`, the weights were refitted and `rows` replace all stored rows. `row_count` is the number
    of rows stored afterwards, and `label_counts` holds the labelled nodes of each attribute.
    """

    pseudonyms: np.ndarray
    rows: np.ndarray
    removed: np.ndarray
    state: Arrays
    is_complete: bool
    row_count: int
    label_counts: dict[str, int]


def compute_update(namespace: Namespace, labels: DemographicLabels, saved: Arrays | None) -> PredictionUpdate:
    """Predict the subscribers of `namespace` from `labels`, resuming from the `saved` state if it allows."""
    pseudonyms, is_publishable, population = read_subscriber_graph(namespace)
    classes = labels.select_subscribers(pseudonyms).classes
    label_counts = {name: int(np.count_nonzero(values >= 0)) for name, values in classes.items()}
    nodes = np.flatnonzero(is_publishable)
    subscribers, digests = pseudonyms[nodes], _compute_input_digests(pseudonyms, population, classes, nodes)
    state = {
        "subscribers": subscribers,
        "digests": digests,
        "has_labels": np.array([*label_counts.values()]) > 0,
    }

    saved_indices, is_changed, removed = compare_digests(saved, subscribers, digests)
    updated_count = int(saved["updated_count"] + is_changed.sum() + len(removed)) if saved else 0
    if (
        saved
        and updated_count <= MAX_UPDATED_SHARE * len(nodes)
        and np.array_equal(saved["has_labels"], state["has_labels"])
    ):
        has_row = np.append(saved["has_row"], False)[saved_indices]
    else:
        saved, updated_count, is_changed[:], has_row = None, 0, True, np.zeros(len(nodes), bool)

    nodes, method, attributes = nodes[is_changed], namespace.settings.demographics_method, []
    for name, class_names in layout.CLASSES.items():
        predictor = AttributePredictor(population, len(class_names), method)
        if saved:
            weights = {key.removeprefix(name): array for key, array in saved.items() if key.startswith(name)}
            predictor.resume(classes[name], weights, nodes)
        else:
            predictor.fit(classes[name])
        attributes.append(_predict_attribute(name, predictor, population, nodes))
        state |= {name + key: array for key, array in predictor.export_weights().items()}
    del predictor  # its tables are the largest, so the rows are assembled without them

    rows = np.zeros(len(nodes), layout.get_row_dtype())
    rows["age"], rows["gender"] = attributes
    rows["method"], rows["degree"] = layout.METHODS.index(method), population.graph.degree[nodes]
    has_row[is_changed] = has_prediction = (rows["age"]["basis"] | rows["gender"]["basis"]) > 0
    return PredictionUpdate(
        pseudonyms[nodes[has_prediction]],
        rows if has_prediction.all() else rows[has_prediction],
        np.append(removed, pseudonyms[nodes[~has_prediction]]),
        state | {"has_row": has_row, "updated_count": np.array(updated_count)},
        saved is None,
        int(has_row.sum()),
        label_counts,
    )


def _compute_input_digests(
    pseudonyms: np.ndarray, population: AttributedGraph, classes: Arrays, nodes: np.ndarray
) -> np.ndarray:
    """Return for each of `nodes` a uint64 hash of its features, its seed distances and its neighbourhood.

    The neighbourhood is the pseudonym, degree and `classes` of the node and each contact, with edge weights.
    """
    graph, node_digests = population.graph, mix_bits(pseudonyms)
    for column in (graph.degree, *classes.values()):
        node_digests = mix_bits(node_digests + column.astype(np.uint64))
    node_digests = node_digests.astype(np.uint32)  # so that a float64 sum is exact in any order
    distances = [SeedDistance(graph, labels).hops for labels in classes.values()]

    def hash_block(block: np.ndarray) -> np.ndarray:
        row, contact, weight = graph.get_edges(block)
        contact_sums = np.bincount(row, node_digests[contact] * weight.astype(np.float64), len(block))
        columns = [contact_sums.astype(np.int64), node_digests[block], *(hops[block] for hops in distances)]
        features = population.features.take(block, axis=0).view(np.uint32)
        return compute_digests(np.column_stack([*columns, features]))

    return np.concatenate([pseudonyms[:0], *map(hash_block, iter_blocks(nodes, 2048))])


def _predict_attribute(
    name: str, predictor: AttributePredictor, population: AttributedGraph, nodes: np.ndarray
) -> np.ndarray:
    """Return the stored fields of the attribute `name` for `nodes` of `population`, from `predictor`."""
    rows = np.zeros(len(nodes), layout.get_row_dtype()[name])
    for block_rows, block in zip(iter_blocks(rows, 2048), iter_blocks(nodes, 2048), strict=True):
        predictions, hops = predictor.predict(block), predictor.get_seed_distances(block)
        block_rows["probabilities"], block_rows["answer"] = predictions.probabilities, predictions.classes
        block_rows["basis"], block_rows["distance"] = predictions.basis, np.where(hops < UNREACHED, hops, -1)
        block_rows["seeds"] = count_seed_neighbours(population.graph, predictor.labels, block)
    return rows
