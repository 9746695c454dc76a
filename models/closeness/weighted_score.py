"""The default closeness: a weighted sum of the regularity, volume and reciprocity of an edge's events.

Counts enter as logarithms, so that one long evening of texts does not outweigh a call every day. The sum
is a log-odds scale on which only differences between one subscriber's contacts mean anything.
"""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from models.closeness.edge_stats import EdgeStats
from models.closeness.ranking import find_ordered_pairs

FEATURE_NAMES = (
    "active_days",
    "texts",
    "calls",
    "span",
    "reciprocity",
    "recency",
    "shared_contacts",
    "attention",
    "effort",
)
# Fitted to later contact in the Copenhagen Networks Study, in steps of 0.05 and none below that.
# The weight of effort is a prior, which later contact neither supports nor contradicts.
DEFAULT_WEIGHTS = np.array([0.65, 0.35, 0.1, 0.3, 0.35, 0.05, 0.05, 0.65, 0.4])
# The prior's precision: some 500 ratings weigh as much as the default weights do.
PRIOR_PRECISION = 100.0
RECENCY_HALF_LIFE_DAYS = 7


def compute_features(edges: EdgeStats, feed_has_texts: bool = True) -> NDArray[np.float64]:
    """Return the features (edges, features) of `edges`, in the order of `FEATURE_NAMES`.

    `feed_has_texts` is false for a feed of calls only.
    """
    sent, received = edges.calls_out + edges.texts_out, edges.calls_in + edges.texts_in
    # Without texts, calls carry all the volume, and a contact's few calls say less about their activity.
    call_factor, attention_factor = (1, 1) if feed_has_texts else (4, 0.5)
    return np.stack(
        [
            np.log(np.maximum(edges.active_day_count, 0.25)),  # 0 if all calls were missed
            np.log1p(edges.texts_out + edges.texts_in),
            # An hour of talk counts as one more call, which mostly separates equal scores.
            call_factor * np.log1p(edges.calls_out + edges.calls_in + edges.duration_s / 3600),
            np.log1p(edges.first_age_days - edges.last_age_days),
            2 * np.minimum(sent, received) / np.maximum(sent + received, 1),
            0.5 ** (edges.last_age_days / RECENCY_HALF_LIFE_DAYS),
            edges.shared_contact_count / edges.contact_degree,
            # Attention is lower for a contact who is inactive, or whose degree is much higher.
            (0.3 * np.log(edges.degree / edges.contact_degree) - np.log1p(edges.contact_idle_days))
            * attention_factor,
            np.sqrt(sent / np.maximum(edges.subscriber_events_out, 1)),
        ],
        axis=1,
    )


class WeightedScoreModel:
    """A linear score whose `weights` have a Gaussian prior with mean `prior` (features,) and `precision`."""

    def __init__(self, prior: NDArray = DEFAULT_WEIGHTS, precision: float = PRIOR_PRECISION) -> None:
        self._prior, self._precision, self.weights = prior, precision, prior

    def fit(self, features: NDArray, subscriber: NDArray, rating: NDArray) -> Self:
        """Learn weights for `features` (edges, features) that order each `subscriber`'s edges by `rating`.

        This is logistic regression on pairs, so raters need not share a scale. A rater's pairs reuse the same
        few ratings, so their total weight is capped by the number of ratings.
        """
        closer, farther = find_ordered_pairs(subscriber, rating)
        rater = np.unique(subscriber, return_inverse=True)[1]
        pair_rater = rater[closer]
        pair_weight = np.minimum(
            1, (np.bincount(rater) - 1)[pair_rater] / np.bincount(pair_rater)[pair_rater]
        )
        difference = features[closer] - features[farther]
        weights = self._prior.astype(np.float64)
        # The logistic function's slope is at most 1/4, so a step under this Hessian bound always ascends.
        inverse_bound = np.linalg.inv(
            (difference.T * pair_weight) @ difference / 4 + self._precision * np.eye(len(weights))
        )
        for _ in range(200):
            error_probability = (1 - np.tanh(difference @ weights / 2)) / 2
            gradient = difference.T @ (pair_weight * error_probability)
            step = inverse_bound @ (gradient - self._precision * (weights - self._prior))
            weights += step
            if np.abs(step).max() < 1e-7:
                break
        self.weights = weights
        return self

    def predict(self, features: NDArray) -> NDArray[np.float64]:
        """Return the closeness (edges,), in log-odds, for `features` from `compute_features`."""
        return features @ self.weights
