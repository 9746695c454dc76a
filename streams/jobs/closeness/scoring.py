"""Computation of the closeness models' inputs from the graph view, and scoring of its edges."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from celltide.layout.friends import MAX_SCORE_PARTS, OFF_NET, ON_NET, get_suggestion_dtype
from models.closeness import paper, weighted_score
from models.closeness.edge_stats import LOCATION_TYPES, CallStats
from models.closeness.ranking import rank_contacts
from models.grouped import expand_group_ids
from streams.engine import aggregates
from streams.jobs.closeness.contacts import ContactTable, find_active_edges
from streams.jobs.closeness.edge_features import EdgeTable, compute_edge_features
from streams.views.edge_details import EdgeDetailView
from streams.views.graph import GraphView

# The engine stores calls as outgoing, incoming, missed; the paper lists incoming first.
_PAPER_CALL_TYPE_ORDER = np.array([1, 0, 2])

HomeWorkLookup = Callable[[NDArray], tuple[NDArray, NDArray]]
"""Returns the given nodes' home and work cells, or -1."""


def _count_within_nodes(mask: NDArray[np.bool_], rank: NDArray) -> NDArray:
    """Return the cumulative sum of `mask`, which restarts wherever `rank` is 1."""
    totals = np.cumsum(mask)
    return totals - (totals - mask)[np.arange(len(rank)) - rank + 1]


@dataclass(frozen=True)
class CandidateEdges:
    """The edges that are eligible as suggestions, grouped by node. `node_index` indexes `nodes`."""

    nodes: NDArray
    node_index: NDArray
    edges: NDArray
    contact: NDArray


class EgoNetworkStats:
    """The models' inputs for the edges in `graph_view`.

    `contacts` is required if the view covers only some subscribers. Otherwise `max_degree` builds it.
    """

    def __init__(self, graph_view: GraphView, max_degree: int, contacts: ContactTable | None = None) -> None:
        self.graph_view, self.edge_details = graph_view, graph_view.get_view(EdgeDetailView)
        self.contacts = contacts or ContactTable.from_aggregates(
            graph_view.namespace,
            graph_view.aggregates,
            find_active_edges(graph_view.aggregates),
            graph_view.window,
            max_degree,
        )

    def get_active_edges(self, nodes: NDArray) -> tuple[NDArray, NDArray]:
        """Return (index into `nodes`, edge id) for the edges of `nodes` with an event in the window."""
        starts, edges = self.edge_details.get_node_edges(nodes)
        is_active = self.graph_view.edge_counts[edges].any(axis=1)
        return expand_group_ids(starts)[is_active], edges[is_active]

    def find_candidates(self, nodes: NDArray) -> CandidateEdges:
        """Return the active edges of `nodes`, except those to service numbers and opted-out customers."""
        node_index, edges = self.get_active_edges(nodes)
        contact = self.graph_view.edge_contact[edges]
        is_service = self.contacts.look_up_column("is_service", self.graph_view.pseudonyms[contact])
        is_eligible = ~is_service & ~self.graph_view.is_opted_out(contact)
        return CandidateEdges(nodes, node_index[is_eligible], edges[is_eligible], contact[is_eligible])

    def compute_features(self, candidates: CandidateEdges) -> NDArray:
        """Return the default model's features (edges, features) for `candidates`."""
        graph_view = self.graph_view
        edges = EdgeTable(
            candidates.node_index,
            graph_view.pseudonyms[candidates.contact],
            graph_view.edge_counts[candidates.edges],
            self.edge_details.get_edge_active_days(candidates.edges),
            np.bincount(self.get_active_edges(candidates.nodes)[0])[candidates.node_index],
        )
        return compute_edge_features(edges, self.contacts, graph_view.window.today)

    def compute_call_stats(
        self, candidates: CandidateEdges, get_home_work_cells: HomeWorkLookup
    ) -> CallStats:
        """Return the paper's inputs for `candidates`, with locations from `get_home_work_cells`.

        Calls are counted by cell, so a new home or workplace needs no past records.
        """
        by_period = self.edge_details.edge_periods[candidates.edges][:, _PAPER_CALL_TYPE_ORDER].astype(
            np.int64
        )
        seconds = self.graph_view.edge_counts[candidates.edges][
            :, [aggregates.SECONDS_IN, aggregates.SECONDS_OUT]
        ]
        starts, cell, kind, count = self.edge_details.get_edge_locations(candidates.edges)
        edge = expand_group_ids(starts)
        by_location = np.zeros((len(candidates.edges), len(_PAPER_CALL_TYPE_ORDER), len(LOCATION_TYPES)))
        for column, cells in enumerate(get_home_work_cells(candidates.nodes)):
            is_at_location = (cell == cells[candidates.node_index][edge]) & (cell >= 0)
            np.add.at(
                by_location[:, :, column],
                (edge[is_at_location], _PAPER_CALL_TYPE_ORDER[kind[is_at_location]]),
                count[is_at_location],
            )
        by_location[:, :, -1] = by_period.sum(axis=2) - by_location.sum(axis=2)
        return CallStats(np.pad(seconds / 60, ((0, 0), (0, 1))), by_period, by_location)


@dataclass(frozen=True)
class ClosenessModel:
    """The weights of either closeness model, and the number of ratings that they were fitted to."""

    weights: NDArray | paper.PaperWeights
    rating_count: int = 0

    def to_dict(self) -> dict:
        """Return the stored representation, which `from_dict` reads."""
        if isinstance(self.weights, paper.PaperWeights):
            weights = {
                "alpha": np.asarray(self.weights.alpha).tolist(),
                "beta": self.weights.beta.tolist(),
                "gamma": self.weights.gamma.tolist(),
                "lambda_": self.weights.lambda_.tolist(),
            }
            return {
                "name": "paper",
                "parts": paper.COMPONENT_NAMES,
                "weights": weights,
                "ratings": self.rating_count,
            }
        weights = dict(zip(weighted_score.FEATURE_NAMES, self.weights.tolist(), strict=True))
        return {
            "name": "default",
            "parts": weighted_score.FEATURE_NAMES,
            "weights": weights,
            "ratings": self.rating_count,
        }

    @classmethod
    def from_dict(cls, stored_model: dict) -> ClosenessModel:
        """Restore the weights from `stored_model`, a result of `to_dict`."""
        weights = stored_model["weights"]
        if stored_model["name"] == "paper":
            beta, gamma, lambda_ = (np.array(weights[name]) for name in ("beta", "gamma", "lambda_"))
            return cls(paper.PaperWeights(alpha=weights["alpha"], beta=beta, gamma=gamma, lambda_=lambda_))
        return cls(np.array(list(weights.values())))

    def suggest_contacts(
        self, ego_stats: EgoNetworkStats, nodes: NDArray, get_home_work_cells: HomeWorkLookup, top: int
    ) -> tuple[NDArray, NDArray, NDArray]:
        """Return the result of `select_suggestions` for the `top` contacts of each of `nodes`.

        The inputs come from `ego_stats`, and for the paper's model also from `get_home_work_cells`.
        """
        candidates = ego_stats.find_candidates(nodes)
        if isinstance(self.weights, paper.PaperWeights):
            parts = self.weights.compute_components(
                ego_stats.compute_call_stats(candidates, get_home_work_cells)
            )
        else:
            parts = ego_stats.compute_features(candidates) * self.weights
        contact = ego_stats.graph_view.pseudonyms[candidates.contact]
        return select_suggestions(candidates.node_index, contact, parts, ego_stats.contacts, top)


def select_suggestions(
    node_index: NDArray, contact: NDArray, parts: NDArray, contacts: ContactTable, top: int
) -> tuple[NDArray, NDArray, NDArray]:
    """Return (node index, position from 1, suggestion), closest first within each node.

    They are each node's `top` closest contacts, followed by the rest of its `top` closest on-net ones. Each
    edge has its `node_index`, its `contact` (a pseudonym in `contacts`) and a row of score `parts`.
    """
    order, rank = rank_contacts(node_index, parts.sum(axis=1), contact)
    is_on_net = contacts.look_up_column("is_publishable", contact)
    on_net_rank = _count_within_nodes(is_on_net[order], rank)
    rows = order[(rank <= top) | (is_on_net[order] & (on_net_rank <= top))]
    suggestions = np.empty(len(rows), get_suggestion_dtype())
    suggestions["contact"] = contact[rows]
    suggestions["parts"] = np.pad(parts[rows], ((0, 0), (0, MAX_SCORE_PARTS - parts.shape[1])))
    suggestions["network"] = np.where(is_on_net[rows], ON_NET, OFF_NET)
    node_index = node_index[rows]
    return node_index, np.arange(len(rows)) - np.searchsorted(node_index, node_index) + 1, suggestions
