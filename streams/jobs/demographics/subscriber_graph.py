"""The demographic models' input, read from the shards' aggregates one shard at a time."""

from typing import NamedTuple

import numpy as np

from celltide.layout.features import FEATURE_NAMES, expand_features
from celltide.namespace import Namespace
from models.demographics.graph import DynamicGraph
from models.demographics.population import AttributedGraph
from streams.engine.aggregates import EVENTS, SECONDS_OUT
from streams.engine.key_encoder import KeyEncoder
from streams.storage.snapshot import ShardSnapshot, restore_aggregates
from streams.views.customers import read_customers


class SubscriberGraph(NamedTuple):
    """The subscribers with an event in the window. `pseudonyms` and `is_publishable` are indexed by node."""

    pseudonyms: np.ndarray
    is_publishable: np.ndarray
    population: AttributedGraph


class _ShardNodes(NamedTuple):
    pseudonyms: np.ndarray
    is_client: np.ndarray
    stored_features: np.ndarray  # (stored columns, clients), before `expand_features`


class _ShardEdges(NamedTuple):
    subscribers: np.ndarray
    contacts: np.ndarray
    event_counts: np.ndarray


def read_subscriber_graph(namespace: Namespace) -> SubscriberGraph:
    """Read the graph of `namespace`. Nodes and edges are sorted, so the records' order has no effect."""
    shards = (_read_shard(namespace, shard_id) for shard_id in range(namespace.settings.shards))
    shard_nodes, shard_edges = map(list, zip(*shards, strict=True))
    pseudonyms = np.concatenate([nodes.pseudonyms for nodes in shard_nodes])
    graph = DynamicGraph(namespace.settings.max_degree, namespace.settings.weighted_ties)
    graph.ensure_nodes(len(pseudonyms))
    graph.update_edges(*_encode_edges(pseudonyms, shard_edges))

    population, first_node = AttributedGraph(graph, len(FEATURE_NAMES)), 0
    for nodes in shard_nodes:
        clients = first_node + np.flatnonzero(nodes.is_client)
        population.is_client[clients] = True
        population.features[clients] = np.array(expand_features(list(nodes.stored_features))).T
        first_node += len(nodes.pseudonyms)
    is_opted_out = read_customers(namespace).is_opted_out(pseudonyms)
    return SubscriberGraph(pseudonyms, population.is_client & ~is_opted_out, population)


def _read_shard(namespace: Namespace, shard_id: int) -> tuple[_ShardNodes, _ShardEdges]:
    aggregates, _ = restore_aggregates(namespace, ShardSnapshot(namespace, shard_id))
    pseudonyms = aggregates.subscribers.keys
    nodes = np.flatnonzero(aggregates.counters[: len(pseudonyms), EVENTS] > 0)
    nodes = nodes[np.argsort(pseudonyms[nodes])]
    is_client = read_customers(namespace).is_client(pseudonyms, aggregates.counters[: len(pseudonyms)])[nodes]
    stored_features = np.array(aggregates.get_feature_columns(nodes[is_client]), np.float32)

    subscribers, contacts = aggregates.get_edge_endpoints()
    # An edge's two directions may be committed separately, so only one is used.
    edges = np.flatnonzero(subscribers < contacts)
    event_counts = sum(aggregates.edge_counts.take(edges, axis=0).T[:SECONDS_OUT], np.zeros(len(edges)))
    edges, event_counts = edges[event_counts > 0], event_counts[event_counts > 0]
    return (
        _ShardNodes(pseudonyms[nodes], is_client, stored_features),
        _ShardEdges(subscribers[edges], contacts[edges], event_counts.astype(np.float32)),
    )


def _encode_edges(pseudonyms: np.ndarray, shard_edges: list[_ShardEdges]) -> list[np.ndarray]:
    """Consume `shard_edges`, and return both endpoints' indices in `pseudonyms`, and the event counts."""
    encoder, parts = KeyEncoder(pseudonyms), []
    while shard_edges:
        edges = shard_edges.pop(0)
        nodes, contacts = encoder.find_ids(edges.subscribers), encoder.find_ids(edges.contacts)
        order = np.argsort(nodes.astype(np.int64) * len(pseudonyms) + contacts)
        order = order[contacts[order] >= 0]  # the contact's shard may not have committed yet
        parts.append((nodes[order], contacts[order], edges.event_counts[order]))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]
