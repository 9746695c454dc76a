"""The contact graph: subscribers and edge counts, as of the shards' last commits."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import numpy as np

from celltide.layout import features
from celltide.local_calendar import LocalCalendar
from celltide.namespace import Namespace
from models.arrays import ensure_capacity
from streams.engine.aggregates import EVENTS, ShardAggregates
from streams.engine.key_encoder import KeyEncoder
from streams.engine.rows import MAX_DAY_COUNT, select_rows
from streams.storage.snapshot import restore_aggregates
from streams.storage.stream_time_tracker import read_window
from streams.views.changelog_reader import ChangelogReader
from streams.views.customers import read_customers


class DerivedView(ABC):
    """A table over the node, edge and cell ids of `graph`, which passes it every delta that it reads."""

    def __init__(self, graph: GraphView) -> None:
        self.graph = graph

    def add_edges(self, edges: np.ndarray) -> None:  # noqa: B027
        """React to the graph's growth. `edges` holds the ids of the new edges that have a contact."""

    @abstractmethod
    def apply_deltas(self, rows: np.ndarray, nodes: np.ndarray, cells: np.ndarray) -> None:
        """Add the signed `rows`, with the graph's edge ids. `nodes` and `cells` (or -1) are ids by row."""


class GraphView:
    """Subscribers (nodes) and edges, with dense ids that are stable for the life of this object.

    An edge is one side of a pair, so a pair has two. Its counts are all zero once it has expired.

    The view covers the shards `shard_ids` (by default, all) of `namespace`, before the local day `until_day`.
    A contact in another shard is an inactive node with no edges. One read of the shards feeds this view and
    an instance of each of `derived_views`. With `subscribers`, it has only the edges of those pseudonyms.
    """

    def __init__(
        self,
        namespace: Namespace,
        *derived_views: type[DerivedView],
        until_day: int | None = None,
        shard_ids: Iterable[int] | None = None,
        subscribers: np.ndarray | None = None,
    ) -> None:
        self.namespace, self.window = namespace, read_window(namespace)
        settings = namespace.settings
        self.aggregates = ShardAggregates(settings.window_days, settings.weekend_days)
        self._edge_contact = np.zeros(0, np.int32)
        self._edge_maps: dict[int, np.ndarray] = {}  # by shard, from its local edge ids to this view's
        self._derived_views = {view_class: view_class(self) for view_class in derived_views}
        self._reader = ChangelogReader(namespace, None, shard_ids)
        if until_day is not None:
            last_second = LocalCalendar(settings.timezone).get_day_start(until_day) - 1
            self.window = replace(
                self.window, last_day=until_day - 1, today=until_day - 1, stream_time=last_second
            )
        needs_history = bool(derived_views) or until_day is not None
        days = range(until_day or MAX_DAY_COUNT) if needs_history else range(0)
        for shard_id, snapshot, directory in self._reader.read_snapshots({"rows": days}):
            is_selected = directory.subscribers != 0
            if subscribers is not None:
                is_selected &= KeyEncoder(subscribers.copy()).find_ids(directory.subscribers) >= 0
            # Sorted by pseudonym, so that ids do not depend on the records' arrival order.
            edges = np.flatnonzero(is_selected)
            edges = edges[np.lexsort((directory.contacts[edges], directory.subscribers[edges]))]
            self._edge_maps[shard_id] = np.zeros(0, np.int32)
            self._add_edges(shard_id, edges, directory.subscribers[edges], directory.contacts[edges])
            if not needs_history:
                self._copy_sums(restore_aggregates(namespace, snapshot)[0], edges, self._edge_maps[shard_id])
            for day in filter(days.__contains__, snapshot.days):
                rows = snapshot.decode_rows(day)
                self._apply_deltas(
                    shard_id, select_rows(rows, is_selected.take(rows["edge"]) & (rows["sign"] > 0))
                )

    def _copy_sums(self, source: ShardAggregates, source_edges: np.ndarray, edge_map: np.ndarray) -> None:
        """Take a shard's sums from `source`, which is far cheaper than adding up its history."""
        edges, source_nodes = edge_map[source_edges], np.unique(source.edge_node[source_edges])
        nodes = self.find_nodes(source.subscribers.keys[source_nodes])
        self.aggregates.edge_counts[edges] = source.edge_counts[source_edges]
        self.aggregates.counters[nodes] = source.counters[source_nodes]
        self.aggregates.active_day_bits[nodes] = source.active_day_bits[source_nodes]

    def get_view[View: DerivedView](self, view_class: type[View]) -> View:
        """Return the instance of `view_class`, which must be one of the constructor's `derived_views`."""
        return cast(View, self._derived_views[view_class])

    def _add_edges(
        self, shard_id: int, local_ids: np.ndarray, subscribers: np.ndarray, contacts: np.ndarray
    ) -> None:
        if not len(local_ids):
            return
        aggregates = self.aggregates
        edges, new_edges = aggregates.add_edges(subscribers, contacts)
        self._edge_maps[shard_id] = ensure_capacity(self._edge_maps[shard_id], int(local_ids.max()) + 1)
        self._edge_maps[shard_id][local_ids] = edges
        self._edge_contact = ensure_capacity(self._edge_contact, aggregates.edges.size)
        self._edge_contact[new_edges] = aggregates.edge_node[new_edges]
        new_edges = new_edges[aggregates.edge_has_contact[new_edges]]
        self._edge_contact[new_edges] = aggregates.add_subscribers(
            aggregates.get_edge_endpoints(new_edges)[1]
        )
        for view in self._derived_views.values():
            view.add_edges(new_edges)

    def _apply_deltas(self, shard_id: int, rows: np.ndarray) -> None:
        if not len(rows):
            return
        rows["edge"] = edges = self._edge_maps[shard_id].take(rows["edge"])
        self.aggregates.apply_deltas(rows)
        nodes, cells = self.edge_node.take(edges), self._reader.cell_maps[shard_id].take(rows["cell"])
        for view in self._derived_views.values():
            view.apply_deltas(rows, nodes, cells)

    @property
    def cell_names(self) -> list[str]:
        return self._reader.cell_encoder.names

    @property
    def pseudonyms(self) -> np.ndarray:
        return self.aggregates.subscribers.keys

    def find_nodes(self, pseudonyms: np.ndarray) -> np.ndarray:
        """Return the node id of each of `pseudonyms`, or -1 where it is unknown."""
        return self.aggregates.subscribers.find_ids(pseudonyms)

    def _get_counter(self, column: int, nodes: np.ndarray | None) -> np.ndarray:
        return self.aggregates.counters[slice(len(self.pseudonyms)) if nodes is None else nodes, column]

    def is_active(self, nodes: np.ndarray | None = None) -> np.ndarray:
        """Return whether each of `nodes` (by default, all) has an event in the window."""
        return self._get_counter(EVENTS, nodes) > 0

    def is_client(self, nodes: np.ndarray | None = None) -> np.ndarray:
        """Return whether each of `nodes` (by default, all) is active and in the customers table.

        Without that table, a client is a subscriber with a record of their own.
        """
        selection = slice(len(self.pseudonyms)) if nodes is None else nodes
        counters = self.aggregates.counters[selection]
        return read_customers(self.namespace).is_client(self.pseudonyms[selection], counters)

    def is_publishable(self, nodes: np.ndarray | None = None) -> np.ndarray:
        """Return whether each of `nodes` (by default, all) is a client who has not opted out."""
        return self.is_client(nodes) & ~self.is_opted_out(nodes)

    def is_opted_out(self, nodes: np.ndarray | None = None) -> np.ndarray:
        """Return whether the customers table lists each of `nodes` (by default, all) as opted out."""
        pseudonyms = self.pseudonyms if nodes is None else self.pseudonyms[nodes]
        return read_customers(self.namespace).is_opted_out(pseudonyms)

    def get_features(self, nodes: np.ndarray) -> np.ndarray:
        """Return the features of `nodes`, shaped (nodes, `celltide.layout.features.FEATURE_NAMES`)."""
        return np.stack(
            features.expand_features(self.aggregates.get_feature_columns(np.asarray(nodes))), axis=1
        )

    @property
    def edge_node(self) -> np.ndarray:
        return self.aggregates.edge_node[: self.aggregates.edges.size]

    @property
    def edge_has_contact(self) -> np.ndarray:
        return self.aggregates.edge_has_contact[: self.aggregates.edges.size]

    @property
    def edge_contact(self) -> np.ndarray:
        """The contact's node id by edge. Records with no contact have a self-loop, whose counts stay zero."""
        return self._edge_contact[: self.aggregates.edges.size]

    @property
    def edge_counts(self) -> np.ndarray:
        """A row for each edge, with the columns that `streams.engine.aggregates` defines."""
        return self.aggregates.edge_counts[: self.aggregates.edges.size]
