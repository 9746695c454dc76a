"""Closeness's first pass: what scoring needs to know of a contact, who may be in another shard."""

from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from celltide.errors import NoDataYet
from celltide.namespace import Namespace
from celltide.store import Transaction
from models.closeness import ego_networks
from models.grouped import select_group_rows
from streams.engine import aggregates as columns
from streams.engine.aggregates import ShardAggregates
from streams.engine.key_encoder import KeyEncoder, combine_keys, mix_bits
from streams.engine.window import RetentionWindow
from streams.jobs.feature import ShardJob
from streams.jobs.shard_context import Arrays, ShardContext, read_saved_state
from streams.jobs.subscriber_digests import compute_digests
from streams.storage import reference_tables
from streams.storage.stream_time_tracker import read_window
from streams.views.customers import read_customers
from streams.views.day_bitsets import build_day_mask, expand_day_bitsets

CALL_COLUMNS, SMS_COLUMNS = [columns.CALLS_OUT, columns.CALLS_IN], [columns.SMS_OUT, columns.SMS_IN]
MIN_TEXTING_SHARE = 0.1  # of subscribers; below it, a feed counts as calls only


def find_active_edges(aggregates: ShardAggregates) -> NDArray:
    """Return the ids of the edges of `aggregates` that have an event in the window, in order of node id."""
    pairs = aggregates.edge_counts[: aggregates.edges.size].view(np.uint64)  # NumPy reduces short rows slowly
    edges = np.flatnonzero(reduce(np.bitwise_or, pairs.T))
    return np.sort(aggregates.edge_node.take(edges).astype(np.int64) << 32 | edges) & 0xFFFF_FFFF


@dataclass(frozen=True)
class ContactTable:
    """A row for each subscriber with an edge in the window. `neighbours` has `degree` pseudonyms for each.

    `last_active_day` is the last local day with a call or a text, or 0.
    """

    subscribers: NDArray
    degree: NDArray
    last_active_day: NDArray
    is_service: NDArray
    is_publishable: NDArray
    has_texts: NDArray
    neighbours: NDArray

    @classmethod
    def from_aggregates(
        cls,
        namespace: Namespace,
        aggregates: ShardAggregates,
        edges: NDArray,
        window: RetentionWindow,
        max_degree: int,
    ) -> ContactTable:
        """Summarize `aggregates` of `namespace` up to the `window`'s today.

        `edges` is the result of `find_active_edges`, and `max_degree` is the setting.
        """
        degree = np.bincount(aggregates.edge_node.take(edges))
        nodes = np.flatnonzero(degree)
        degree, subscribers = degree[nodes], aggregates.subscribers.keys[nodes]
        node_index, counts = np.repeat(np.arange(len(nodes)), degree), aggregates.edge_counts.take(edges, 0).T
        has_calls = (counts[columns.CALLS_OUT] | counts[columns.CALLS_IN]) > 0
        has_texts = (counts[columns.SMS_OUT] | counts[columns.SMS_IN]) > 0
        is_service = ego_networks.is_service_number(
            node_index,
            counts[columns.CALLS_OUT] + counts[columns.SMS_OUT] + counts[columns.MISSED_OUT],
            counts[columns.CALLS_IN] + counts[columns.SMS_IN] + counts[columns.MISSED_IN],
            has_calls & has_texts,
            len(nodes),
            max_degree,
        )
        bitsets = reduce(np.bitwise_or, aggregates.active_day_bits.take(nodes, 0).swapaxes(0, 1))
        days = expand_day_bitsets(bitsets, window)[:, ::-1]
        return cls(
            subscribers,
            degree.astype(np.int32),
            np.where(days.any(axis=1), window.today - days.argmax(axis=1), 0).astype(np.int32),
            is_service,
            read_customers(namespace).is_publishable(subscribers, aggregates.counters.take(nodes, 0)),
            np.bincount(node_index, has_texts, len(nodes)) > 0,
            aggregates.get_edge_endpoints(edges)[1],
        )

    def to_arrays(self) -> Arrays:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def feed_has_texts(self) -> bool:
        return bool(self.has_texts.sum() >= MIN_TEXTING_SHARE * len(self.has_texts))

    @cached_property
    def _encoder(self) -> KeyEncoder:
        return KeyEncoder(self.subscribers)

    @cached_property
    def _neighbour_starts(self) -> NDArray:
        # The last group is empty, and stands for an absent subscriber.
        return np.cumsum(np.concatenate([[0], self.degree, [0]]))

    def look_up_column(self, name: str, pseudonyms: NDArray) -> NDArray:
        """Return the column `name` for `pseudonyms`. It is zero where their shard has no edge yet."""
        return self.look_up_values(getattr(self, name), pseudonyms)

    def look_up_values(self, column: NDArray, pseudonyms: NDArray) -> NDArray:
        """Return the values for `pseudonyms` of `column`, which is shaped like `subscribers`, or zeros."""
        rows = self._encoder.find_ids(pseudonyms)
        if not len(column):
            return np.zeros(len(rows), column.dtype)
        return column.take(rows) * (rows >= 0)

    def get_neighbours(self, pseudonyms: NDArray) -> tuple[NDArray, NDArray]:
        """Return `(starts, neighbours)`, the contacts' pseudonyms for each of `pseudonyms` in CSR form."""
        rows = self._encoder.find_ids(pseudonyms)
        starts, indices = select_group_rows(
            self._neighbour_starts, np.where(rows < 0, len(self.degree), rows)
        )
        return starts, self.neighbours[indices]


def read_contact_state(namespace: Namespace, shard_id: int, names: tuple[str, ...]) -> Arrays:
    """Return the arrays `names` that the job saved for `shard_id` of `namespace`, or raise `NoDataYet`."""
    if (state := read_saved_state(namespace, "contacts", shard_id, names)) is None:
        raise NoDataYet(f"The contacts job has no result for shard {shard_id}. Run `celltide refresh`.")
    return state


def read_contact_table(namespace: Namespace) -> ContactTable:
    """Return the table that `ContactsJob` saved for all shards of `namespace`, or raise `NoDataYet`."""
    names = tuple(field.name for field in fields(ContactTable))
    states = [read_contact_state(namespace, shard_id, names) for shard_id in range(namespace.settings.shards)]
    return ContactTable(**{name: np.concatenate([state.pop(name) for state in states]) for name in names})


def sum_by_subscriber(edge_digests: NDArray, degree: NDArray) -> NDArray:
    """Return the wrapping sum of each subscriber's `edge_digests` (uint64), given each positive `degree`."""
    return np.add.reduceat(edge_digests, np.cumsum(degree) - degree)


class ContactsJob(ShardJob):
    """Saves each shard's `ContactTable`, and two arrays for the shard's own scoring.

    ``day_bitsets`` has, for each of ``neighbours``, the days with a call or a text, so that only changed days
    are read. ``digests`` covers each subscriber's edges, their counts and those days.
    """

    interval_s = 10.0

    def get_input_version(self) -> Any:
        customers_version = reference_tables.read_table_versions(self.namespace).get("customers")
        return read_window(self.namespace).today, customers_version, self.namespace.settings.max_degree

    def refresh_shard(self, shard: ShardContext, transaction: Transaction) -> dict[str, Any] | None:
        aggregates, max_degree = shard.data.aggregates, self.namespace.settings.max_degree
        edges = find_active_edges(aggregates)
        table = ContactTable.from_aggregates(self.namespace, aggregates, edges, shard.window, max_degree)
        day_bitsets = _update_day_bitsets(shard).take(edges, axis=0)
        edge_digests = combine_keys(
            table.neighbours, compute_digests(aggregates.edge_counts.take(edges, axis=0).view(np.uint64))
        )
        edge_digests = combine_keys(mix_bits(edge_digests), compute_digests(day_bitsets))
        digests = sum_by_subscriber(mix_bits(edge_digests), table.degree)
        state = table.to_arrays() | {"day_bitsets": day_bitsets, "digests": digests}
        return {} if shard.save_state_if_changed(state) else None


def _update_day_bitsets(shard: ShardContext) -> NDArray:
    """Return the days with a call or a text, by edge id of the aggregates of `shard`."""
    scanned = shard.data.summarize_days(shard.changed_days).edge_bitsets
    word_count = scanned.shape[1]
    bitsets = scanned & build_day_mask(shard.changed_days, word_count)
    if saved := shard.saved_state:
        keys = combine_keys(np.repeat(saved["subscribers"], saved["degree"]), saved["neighbours"])
        edges = shard.data.aggregates.edges.find_ids(keys)
        retained = np.flatnonzero(edges >= 0)
        edges, unchanged = edges[retained], build_day_mask({*shard.days} - {*shard.changed_days}, word_count)
        for word in range(word_count):
            bitsets[:, word][edges] |= saved["day_bitsets"][:, word].take(retained) & unchanged[word]
    return bitsets
