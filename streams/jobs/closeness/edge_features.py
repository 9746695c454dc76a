"""The default closeness model's features, from plain arrays of edges."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from models.closeness import ego_networks, weighted_score
from models.closeness.edge_stats import EdgeStats
from models.grouped import compute_group_starts
from streams.engine import aggregates
from streams.engine.key_encoder import KeyEncoder
from streams.jobs.closeness.contacts import ContactTable


@dataclass(frozen=True)
class EdgeTable:
    """The edges that some subscribers may be suggested, in order of `node_index`, a row for each.

    `contacts` holds pseudonyms, and `counts` the columns of `ShardAggregates.edge_counts`. `active_days` is
    boolean, with a column for each day up to stream time's. `degree` includes the ineligible edges.
    """

    node_index: NDArray
    contacts: NDArray
    counts: NDArray
    active_days: NDArray
    degree: NDArray


def compute_edge_features(edges: EdgeTable, contacts: ContactTable, today: int) -> NDArray:
    """Return the features (edges, features) of `edges` on the local day `today`, given their `contacts`."""
    counts, days, encoder = edges.counts.astype(np.float64), edges.active_days, KeyEncoder()
    contact_ids = encoder.encode_keys(edges.contacts).astype(np.int64)
    neighbour_starts, neighbours = contacts.get_neighbours(encoder.keys)
    neighbour_ids = encoder.find_ids(neighbours)
    shared = ego_networks.count_shared_contacts(
        compute_group_starts(edges.node_index, 0),
        contact_ids,
        contact_ids,
        neighbour_starts,
        np.where(neighbour_ids < 0, encoder.size, neighbour_ids),
    )
    # Another network's subscriber is only partly observed.
    is_observed, contact_degree, last_active_day = (
        contacts.look_up_column(name, edges.contacts)
        for name in ("is_publishable", "degree", "last_active_day")
    )
    events_out = counts[:, aggregates.CALLS_OUT] + counts[:, aggregates.SMS_OUT]
    active_day_count, day_count = np.count_nonzero(days, axis=1), days.shape[1]
    return weighted_score.compute_features(
        EdgeStats(
            calls_out=counts[:, aggregates.CALLS_OUT],
            calls_in=counts[:, aggregates.CALLS_IN],
            texts_out=counts[:, aggregates.SMS_OUT],
            texts_in=counts[:, aggregates.SMS_IN],
            duration_s=counts[:, aggregates.SECONDS_OUT] + counts[:, aggregates.SECONDS_IN],
            active_day_count=active_day_count,
            first_age_days=np.where(active_day_count, day_count - 1 - days.argmax(axis=1), day_count),
            last_age_days=np.where(active_day_count, days[:, ::-1].argmax(axis=1), day_count),
            shared_contact_count=shared,
            subscriber_events_out=np.bincount(edges.node_index, events_out)[edges.node_index],
            degree=edges.degree,
            contact_degree=np.where(is_observed, contact_degree, edges.degree),
            contact_idle_days=(today - last_active_day).clip(0, day_count) * is_observed,
        ),
        contacts.feed_has_texts,
    )
