"""FlowKit's small-count rule: no figure is disclosed that is based on 15 or fewer subscribers.

This module decides for every aggregate that leaves Celltide under the rule.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from celltide.errors import CelltideError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike

SUPPRESSION_THRESHOLD = 15
TOTAL_BREAKDOWN = "all"
WITHHELD_AREA_MESSAGE = (
    f"This is based on {SUPPRESSION_THRESHOLD} or fewer subscribers, or would reveal a figure that is, or no"
    " area has this name."
)


class SuppressedError(CelltideError):
    """The answer exists, but is based on too few subscribers."""


def is_disclosable(subscribers: float | None) -> bool:
    """Return whether a figure based on `subscribers` may be disclosed.

    None stands for grid totals, which arrive already aggregated.

    >>> is_disclosable(15), is_disclosable(16), is_disclosable(None)
    (False, True, True)
    """
    return subscribers is None or subscribers > SUPPRESSION_THRESHOLD


def compute_disclosure_mask(subscribers: ArrayLike) -> np.ndarray:
    """Apply `is_disclosable` to `subscribers`, of any shape, in which grid totals are NaN or negative."""
    import numpy as np

    counts = np.asarray(subscribers, float)
    return ~((counts >= 0) & (counts <= SUPPRESSION_THRESHOLD))


def is_breakdown_disclosable(classes: ArrayLike) -> bool:
    """Return whether none of the subscriber counts in `classes` is small. An empty class is not small."""
    import numpy as np

    return not _is_small_count(np.asarray(classes)).any()


def is_sum_disclosable(subscribers: float | None, parts: Sequence[float | None]) -> bool:
    """Return whether a sum over `subscribers`, such as a zone's, may be disclosed beside its parts.

    `parts` holds the subscriber count of each nonempty part. The remainder after subtracting the disclosed
    parts must be empty, or be based on enough subscribers itself.
    """
    disclosed = [part or 0 for part in parts if is_disclosable(part)]
    if subscribers is None or len(disclosed) == len(parts):
        return is_disclosable(subscribers)
    return is_disclosable(subscribers - sum(disclosed))


def compute_population_disclosure_mask(
    home: ArrayLike, work: ArrayLike, by: ArrayLike, group: ArrayLike, subscribers: ArrayLike
) -> np.ndarray:
    """Return which of the population tables' n rows may be disclosed, judging the three tables together.

    All arguments have shape (n,).
    A row counts the `subscribers` of one `group` (such as "female") of a breakdown `by` (such as "gender",
    or `TOTAL_BREAKDOWN`). Residents have "" for `work`, workers have "" for `home`, and flows have both.

    A breakdown is suppressed whole if one class, or its unclassified remainder, is small. Flows add up
    towards an area's residents and workers, so wherever the flows shown would leave a small remainder of
    either, the smallest of them is suppressed too.
    """
    import numpy as np

    counts = np.asarray(subscribers, np.int64)
    if not len(counts):
        return np.zeros(0, bool)
    homes, works, breakdowns = (np.asarray(column, str) for column in (home, work, by))
    is_total, is_flow = breakdowns == TOTAL_BREAKDOWN, (homes != "") & (works != "")
    home_id, work_id, breakdown_code = (
        _factorize_values(homes),
        _factorize_values(works),
        _factorize_values(breakdowns),
    )
    location_id, class_id = (
        _factorize_pairs(home_id, work_id),
        _factorize_pairs(breakdown_code, _factorize_values(np.asarray(group, str))),
    )
    breakdown_id = _factorize_pairs(location_id, breakdown_code)
    margins = [
        (_factorize_pairs(home_id, class_id), (works == "") & (homes != "")),
        (_factorize_pairs(work_id, class_id), (homes == "") & (works != "")),
    ]

    unclassified = _sum_by_group(location_id, counts * is_total) - _sum_by_group(breakdown_id, counts)
    is_suppressed = _is_small_count(counts) | _is_small_count(unclassified)
    while True:
        is_suppressed = (_sum_by_group(breakdown_id, is_suppressed) > 0) | (
            _sum_by_group(location_id, is_suppressed & is_total) > 0
        )
        disclosed = ~is_suppressed & (counts > 0)
        is_disclosed_flow = disclosed & is_flow
        for margin, is_margin in margins:
            remainder = _sum_by_group(margin, counts * (is_margin & disclosed)) - _sum_by_group(
                margin, counts * is_disclosed_flow
            )
            exposed_rows = np.flatnonzero(is_disclosed_flow & _is_small_count(remainder))
            if len(exposed_rows):
                exposed_rows = exposed_rows[np.lexsort((location_id[exposed_rows], counts[exposed_rows]))]
                is_suppressed[exposed_rows[np.unique(margin[exposed_rows], return_index=True)[1]]] = True
                break
        else:
            return disclosed


def _is_small_count(counts: np.ndarray) -> np.ndarray:
    return (counts > 0) & (counts <= SUPPRESSION_THRESHOLD)


def _factorize_values(values: np.ndarray) -> np.ndarray:
    import numpy as np

    return np.unique(values, return_inverse=True)[1]


def _factorize_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _factorize_values(first * (second.max() + 1) + second)


def _sum_by_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each row, the sum of `values` over the rows with its id in `groups`."""
    import numpy as np

    return np.bincount(groups, values)[groups]
