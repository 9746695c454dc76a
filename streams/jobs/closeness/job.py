"""Closeness's second pass, which rescores only the subscribers whose candidate edges changed.

An edge's score also depends weakly on the contact's other edges and on the date. Those terms are updated for
all subscribers once per day of stream time, when edges expire from the window anyway.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from celltide.layout import friends, routines
from celltide.store import Transaction
from models.blocks import iter_blocks
from models.closeness import paper, weighted_score
from models.grouped import expand_group_ids, select_group_rows
from streams.engine.key_encoder import combine_keys, mix_bits
from streams.jobs.closeness.contacts import (
    ContactTable,
    read_contact_state,
    read_contact_table,
    sum_by_subscriber,
)
from streams.jobs.closeness.edge_features import EdgeTable, compute_edge_features
from streams.jobs.closeness.ratings import read_rated_edges
from streams.jobs.closeness.scoring import ClosenessModel, EgoNetworkStats, select_suggestions
from streams.jobs.feature import ShardJob
from streams.jobs.routines.homes import HomeWorkReader
from streams.jobs.shard_context import Arrays, MergeContext, ShardContext
from streams.jobs.subscriber_digests import compare_digests, compute_digests
from streams.storage import reference_tables
from streams.storage.stream_time_tracker import read_window
from streams.views.customers import read_customers
from streams.views.day_bitsets import expand_day_bitsets
from streams.views.edge_details import EdgeDetailView
from streams.views.graph import GraphView

BLOCK_SUBSCRIBERS = 2000
_OWN_ARRAYS = ("subscribers", "degree", "is_publishable", "neighbours", "day_bitsets", "digests")

# Some subscribers' pseudonyms, and the result of `select_suggestions` for them.
SuggestionBlock = tuple[NDArray, tuple[NDArray, NDArray, NDArray]]


class ClosenessJob(ShardJob):
    """Publishes each client's closest contacts."""

    interval_s = 10.0
    staged_keys = (friends.KEY,)

    def get_model_version(self) -> Any:
        settings, versions = self.namespace.settings, reference_tables.read_table_versions(self.namespace)
        return (
            read_window(self.namespace).bounds,
            (versions.get("ratings"), versions.get("customers")),
            (settings.closeness, settings.close_rating, settings.max_degree),
        )

    @cached_property
    def _contacts(self) -> ContactTable:
        return read_contact_table(self.namespace)

    def _build_ego_stats(self, subscribers: NDArray) -> EgoNetworkStats:
        shard_ids = np.unique(subscribers % self.namespace.settings.shards).tolist()
        graph_view = GraphView(self.namespace, EdgeDetailView, shard_ids=shard_ids, subscribers=subscribers)
        return EgoNetworkStats(graph_view, self.namespace.settings.max_degree, self._contacts)

    def fit(self, transaction: Transaction, cold: bool) -> dict[str, Any]:
        return self._fit_model().to_dict() | {"max_degree": self.namespace.settings.max_degree}

    def _fit_model(self) -> ClosenessModel:
        settings, edges = self.namespace.settings, None
        if (ratings := reference_tables.read_table(self.namespace, "ratings")) is not None:
            ego_stats = self._build_ego_stats(ratings["subscriber"].unique().to_numpy())
            homes = HomeWorkReader(self.namespace, ego_stats.graph_view)
            edges = read_rated_edges(self.namespace, ego_stats, homes.read_cells)
        if edges is None:
            is_paper = settings.closeness == "paper"
            return ClosenessModel(paper.PUBLISHED_WEIGHTS if is_paper else weighted_score.DEFAULT_WEIGHTS)
        if settings.closeness == "paper":
            paper_model = paper.PaperScoreModel(settings.close_rating).fit(edges.call_stats, edges.rating)
            return ClosenessModel(paper_model.weights, len(edges.rating))
        model = weighted_score.WeightedScoreModel().fit(edges.features, edges.subscriber, edges.rating)
        return ClosenessModel(model.weights, len(edges.rating))

    def refresh_shard(self, shard: ShardContext, transaction: Transaction) -> dict[str, Any] | None:
        own = read_contact_state(self.namespace, shard.shard_id, _OWN_ARRAYS)
        model, rows = ClosenessModel.from_dict(shard.parameters), np.flatnonzero(own["is_publishable"])
        is_paper, subscribers = isinstance(model.weights, paper.PaperWeights), own["subscribers"][rows]
        contact_flags = self._contacts.look_up_values(self._contact_flags, own["neighbours"])
        is_excluded = (contact_flags & 1 > 0) | read_customers(self.namespace).is_opted_out(own["neighbours"])
        contact_digests = mix_bits(own["neighbours"]) * (contact_flags | is_excluded)
        digests = (own["digests"] + sum_by_subscriber(contact_digests, own["degree"]))[rows]
        if is_paper:
            locations = routines.read_rows(self.namespace, subscribers)[0]
            digests += compute_digests(np.stack([locations["home"], locations["work"]], axis=1))
        changes = compare_digests(shard.saved_state, subscribers, digests)
        if not (changes.is_changed.any() or len(changes.removed)):
            return None
        shard.new_state = {"subscribers": subscribers, "digests": digests}
        friends.delete_suggestions(shard.output, transaction, changes.removed)
        for pseudonyms, (node_index, rank, suggestions) in (
            self._score_from_history(model, subscribers[changes.is_changed])
            if is_paper
            else self._score_from_counts(model, shard, own, rows[changes.is_changed], is_excluded)
        ):
            table = np.zeros(
                (len(pseudonyms), friends.MAX_STORED_SUGGESTIONS), friends.get_suggestion_dtype()
            )
            table[node_index, rank - 1] = suggestions
            friends.write_suggestions(shard.output, transaction, pseudonyms, table)
        return {"rescored": int(np.count_nonzero(changes.is_changed))}

    @cached_property
    def _contact_flags(self) -> NDArray:
        """By row of the contact table: bit 0 for a service number, and bit 1 for an on-net one."""
        return self._contacts.is_service + np.uint8(2) * self._contacts.is_publishable

    def _score_from_counts(
        self, model: ClosenessModel, shard: ShardContext, own: Arrays, rows: NDArray, is_excluded: NDArray
    ) -> Iterator[SuggestionBlock]:
        """Score the subscribers at `rows` of `own`, except for their neighbours that `is_excluded`."""
        neighbour_starts = np.concatenate([[0], np.cumsum(own["degree"])])
        for block in iter_blocks(rows, BLOCK_SUBSCRIBERS):
            subscribers, aggregates = own["subscribers"][block], shard.data.aggregates
            starts, indices = select_group_rows(neighbour_starts, block)
            node_index, contacts = expand_group_ids(starts), own["neighbours"][indices]
            edge_ids = aggregates.edges.find_ids(combine_keys(subscribers[node_index], contacts))
            # An edge may have expired since the contacts job ran.
            selected = np.flatnonzero(~is_excluded[indices] & (edge_ids >= 0))
            edges = EdgeTable(
                node_index[selected],
                contacts[selected],
                aggregates.edge_counts.take(edge_ids[selected], axis=0),
                expand_day_bitsets(own["day_bitsets"].take(indices[selected], axis=0), shard.window),
                np.diff(starts)[node_index[selected]],
            )
            parts = compute_edge_features(edges, self._contacts, shard.window.today) * model.weights
            yield (
                subscribers,
                select_suggestions(
                    edges.node_index, edges.contacts, parts, self._contacts, friends.SUGGESTION_COUNT
                ),
            )

    def _score_from_history(self, model: ClosenessModel, subscribers: NDArray) -> Iterator[SuggestionBlock]:
        """The paper's model needs calls by period and cell, which are not saved."""
        ego_stats = self._build_ego_stats(subscribers)
        graph_view = ego_stats.graph_view
        homes, all_nodes = HomeWorkReader(self.namespace, graph_view), graph_view.find_nodes(subscribers)
        for nodes in iter_blocks(all_nodes[all_nodes >= 0], BLOCK_SUBSCRIBERS):
            yield (
                graph_view.pseudonyms[nodes],
                model.suggest_contacts(ego_stats, nodes, homes.read_cells, friends.SUGGESTION_COUNT),
            )

    def merge(self, shards: MergeContext, transaction: Transaction) -> dict[str, Any]:
        friends.write_model(self.namespace, transaction, shards.parameters)
        return {
            "model": shards.parameters["name"],
            "ratings": shards.parameters["ratings"],
            "rescored": shards.sum_counts("rescored", changed_only=True),
        }
