"""Evaluation of both closeness models against the baselines, on ratings or on later contact."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from celltide.errors import NoDataYet
from celltide.local_calendar import day_to_date
from celltide.namespace import Namespace
from celltide.progress import track_progress
from models.closeness import paper, ranking, weighted_score
from streams.engine import aggregates
from streams.jobs.closeness.contacts import CALL_COLUMNS, SMS_COLUMNS
from streams.jobs.closeness.ratings import RatedEdges, look_up_scores, read_rated_edges
from streams.jobs.closeness.scoring import EgoNetworkStats
from streams.jobs.routines.homes import HomeWorkReader
from streams.views.edge_details import EdgeDetailView
from streams.views.graph import GraphView

FOLD_COUNT = 5
MAX_SUBSCRIBERS = 20_000


@dataclass(frozen=True)
class ClosenessEvaluation:
    """The ranking metrics of each model and baseline against one `ground_truth`."""

    ground_truth: str
    method: str
    subscriber_count: int
    pair_count: int
    model_scores: list[dict]
    """Each has `model`, `auc` and `ndcg`; on ratings, also the paper's protocol."""

    def to_dict(self) -> dict:
        """Return the object that `evaluate friends --json` prints."""
        return {
            "against": self.ground_truth,
            "method": self.method,
            "subscribers": self.subscriber_count,
            "pairs": self.pair_count,
            "models": self.model_scores,
        }


def evaluate_ratings(namespace: Namespace, graph_view: GraphView) -> ClosenessEvaluation | None:
    """Cross-validate by rater on the ratings of `namespace`, for the edges in `graph_view`.

    Returns None if no subscriber has two different ratings.
    """
    ego_stats = EgoNetworkStats(graph_view, namespace.settings.max_degree)
    rated_edges = read_rated_edges(namespace, ego_stats, HomeWorkReader(namespace, graph_view).read_cells)
    if rated_edges is None or not len(
        ranking.find_ordered_pairs(rated_edges.subscriber, rated_edges.rating)[0]
    ):
        return None
    fitted_scores = _compute_out_of_fold_scores(rated_edges, namespace.settings.close_rating)
    scores = fitted_scores | {
        f"{name}, no ratings" if name in fitted_scores else name: score
        for name, score in _compute_unfitted_scores(rated_edges).items()
    }
    result = _build_evaluation("ratings", f"Ratings, in {FOLD_COUNT} folds by rater.", rated_edges, scores)
    for row, score in zip(result.model_scores, scores.values(), strict=True):
        row |= _run_paper_protocol(rated_edges, score)
    return result


def evaluate_later_contact(namespace: Namespace, graph_view: GraphView) -> ClosenessEvaluation:
    """Score each model by whether the early edges in `graph_view` have later events in `namespace`."""
    rated_edges, split_day = build_later_contact_dataset(namespace, graph_view)
    method = (
        f"Contacts before {day_to_date(split_day)}, ranked by whether they call or text again from then on."
    )
    return _build_evaluation("later contact", method, rated_edges, _compute_unfitted_scores(rated_edges))


def build_later_contact_dataset(namespace: Namespace, graph_view: GraphView) -> tuple[RatedEdges, int]:
    """Return the edges of the first half of the days in `graph_view`, and the second half's first day.

    An edge's rating is 1 if it has a call or text in the second half, and 0 otherwise.
    """
    publishable_nodes = np.flatnonzero(graph_view.is_publishable())
    sample = publishable_nodes[np.argsort(graph_view.pseudonyms[publishable_nodes])[:MAX_SUBSCRIBERS]]
    edges = graph_view.get_view(EdgeDetailView).get_node_edges(sample)[1]
    active_ages = np.flatnonzero(
        graph_view.get_view(EdgeDetailView).get_edge_active_days(edges)[:, ::-1].any(axis=0)
    )
    if len(active_ages) < 2:
        raise NoDataYet("Evaluating closeness needs ratings, or calls and texts on at least two days.")
    today = graph_view.window.today
    split_day = int(today - (active_ages[0] + active_ages[-1] - 1) // 2)
    ego_stats = EgoNetworkStats(
        GraphView(namespace, EdgeDetailView, until_day=split_day), namespace.settings.max_degree
    )
    nodes = ego_stats.graph_view.find_nodes(graph_view.pseudonyms[sample])
    candidates = ego_stats.find_candidates(nodes[nodes >= 0])
    total_counts = pl.DataFrame(
        {
            "subscriber": graph_view.pseudonyms[graph_view.edge_node[edges]],
            "contact": graph_view.pseudonyms[graph_view.edge_contact[edges]],
            "score": graph_view.edge_counts[edges][:, CALL_COLUMNS + SMS_COLUMNS].sum(axis=1),
        }
    )
    earlier_counts = ego_stats.graph_view.edge_counts[candidates.edges][:, CALL_COLUMNS + SMS_COLUMNS].sum(
        axis=1
    )
    truth = np.where(
        earlier_counts > 0, look_up_scores(ego_stats, candidates, total_counts) > earlier_counts, np.nan
    )
    return RatedEdges.from_candidates(
        ego_stats, candidates, HomeWorkReader(namespace, ego_stats.graph_view).read_cells, truth
    ), split_day


def _compute_out_of_fold_scores(rated_edges: RatedEdges, close_rating: float) -> dict[str, NDArray]:
    """Return both models' scores, each from weights fitted on the other folds' raters."""
    fold = np.unique(rated_edges.subscriber, return_inverse=True)[1] % FOLD_COUNT
    scores = {name: np.zeros(len(fold)) for name in ("default", "paper")}
    for fold_index in track_progress(range(FOLD_COUNT), "Cross-validating", "folds"):
        held_out = fold == fold_index
        train, test = rated_edges.select_rows(~held_out), rated_edges.select_rows(held_out)
        default_model = weighted_score.WeightedScoreModel().fit(
            train.features, train.subscriber, train.rating
        )
        scores["default"][held_out] = default_model.predict(test.features)
        paper_model = paper.PaperScoreModel(close_rating).fit(train.call_stats, train.rating)
        scores["paper"][held_out] = paper_model.predict(test.call_stats)
    return scores


def _run_paper_protocol(rated_edges: RatedEdges, score: NDArray) -> dict[str, float]:
    """Run the paper's protocol, with each rater's three top-rated contacts (random if equal) as targets."""
    order, rank = ranking.rank_contacts(
        rated_edges.subscriber, rated_edges.rating, np.random.default_rng(0).random(len(score))
    )
    is_relevant: NDArray = np.zeros(len(score), bool)
    is_relevant[order] = rank <= ranking.RELEVANT_CONTACT_COUNT
    has_choice: NDArray = (
        np.bincount(rated_edges.subscriber)[rated_edges.subscriber] > ranking.RELEVANT_CONTACT_COUNT
    )
    trial = ranking.suggest_until_matched(
        rated_edges.subscriber[has_choice], score[has_choice], is_relevant[has_choice]
    )
    return {
        "matched": trial.match_count,
        "wanted": trial.target_count,
        "tries": trial.suggestion_count,
        "precision": trial.precision,
        "recall": trial.recall,
        "f_measure": trial.f_measure,
    }


def _compute_unfitted_scores(rated_edges: RatedEdges) -> dict[str, NDArray]:
    """Return the scores of the unfitted models and the baselines, by name."""
    return {
        "default": weighted_score.WeightedScoreModel().predict(rated_edges.features),
        "paper": paper.PaperScoreModel().predict(rated_edges.call_stats),
        "call count": rated_edges.edge_counts[:, CALL_COLUMNS].sum(axis=1),
        "talk time": rated_edges.edge_counts[:, [aggregates.SECONDS_OUT, aggregates.SECONDS_IN]].sum(axis=1),
        "calls and texts": rated_edges.edge_counts[:, CALL_COLUMNS + SMS_COLUMNS].sum(axis=1),
        "active days": rated_edges.features[:, weighted_score.FEATURE_NAMES.index("active_days")],
    }


def _build_evaluation(
    ground_truth: str, method: str, rated_edges: RatedEdges, scores: dict[str, NDArray]
) -> ClosenessEvaluation:
    pairs = ranking.find_ordered_pairs(rated_edges.subscriber, rated_edges.rating)
    if not len(pairs[0]):
        raise NoDataYet(
            "No subscriber has both a contact with later events and one without. Load ratings, or more days."
        )
    is_scored = np.isin(rated_edges.subscriber, rated_edges.subscriber[pairs[0]])
    model_scores = [
        {
            "model": name,
            "auc": ranking.compute_pairwise_accuracy(score, pairs),
            "ndcg": ranking.compute_ndcg(
                rated_edges.subscriber[is_scored], score[is_scored], rated_edges.rating[is_scored]
            ),
        }
        for name, score in scores.items()
    ]
    return ClosenessEvaluation(
        ground_truth, method, len(np.unique(rated_edges.subscriber[is_scored])), len(pairs[0]), model_scores
    )
