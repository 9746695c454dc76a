"""The rules by which a released figure follows the current one."""

import numpy as np
import polars as pl
import pytest

from celltide.layout import curves
from celltide.privacy.activity_release import (
    compute_retention_mask,
    revise_zone_release,
    should_revise_chains,
)
from celltide.privacy.population_release import COUNT_SCHEMA, revise_counts
from celltide.store import Transaction
from streams.jobs.routines.population import suppress_counts
from tests.support.engine_harness import create_namespace


def make_residents(**counts_by_area):
    """Each area has `(total, female, male)`. As in the job, a small area has no breakdown."""
    groups = [("all", "all"), ("gender", "female"), ("gender", "male")]
    rows = [
        ("residents", area, "", *group, count)
        for area, counts in counts_by_area.items()
        for group, count in zip(groups if counts[0] > 15 else groups[:1], counts, strict=False)
        if count
    ]
    return pl.DataFrame(rows, COUNT_SCHEMA, orient="row")


def release_residents(*revisions):
    released = revisions[0].clear()
    for counts in revisions:
        released = revise_counts(released, counts, has_new_survey=False)
    return [row["subscribers"] for row in suppress_counts(released)[0]["residents"]]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((40, 20, 20), (39, 19, 20), [40, 20, 20]),
        ((40, 20, 20), (55, 35, 20), [40, 20, 20]),
        ((40, 20, 20), (56, 35, 21), [56, 35, 21]),
        ((80, 40, 40), (80, 56, 24), [80, 56, 24]),
        ((41, 20, 20), (40, 20, 20), [41]),  # the one unclassified subscriber has left
        ((16, 16, 0), (15, 15, 0), [16, 16]),
        ((15, 15, 0), (16, 16, 0), []),
        ((15, 15, 0), (31, 31, 0), [31, 31]),
        ((16, 16, 0), (0, 0, 0), []),
    ],
)
def test_population_location_is_revised_when_a_row_moves_by_sixteen(first, second, expected):
    assert release_residents(make_residents(a=first), make_residents(a=second)) == expected


def test_small_population_revisions_accumulate():
    revisions = [make_residents(a=(total, 0, 0)) for total in range(100, 120)]
    assert release_residents(*revisions) == [116]


def test_new_survey_scales_its_estimates_to_the_released_count():
    counts = make_residents(a=(39, 0, 0)).with_columns(corrected=78.0)
    released = revise_counts(make_residents(a=(40, 0, 0)), counts, has_new_survey=True)
    assert released.select("subscribers", "corrected").rows() == [(40, 80.0)]
    assert revise_counts(released, counts, has_new_survey=False).equals(released)


@pytest.mark.parametrize(
    ("subscriber_changes", "activity_changes", "expected"),
    [
        ([-1, 0, 0, 0], [-60, 0, 0, 0], [0]),
        ([15, 0, 0, 0], [15, 0, 0, 0], [0]),
        ([16, 1, 0, 0], [16, 1, 0, 0], [1]),
        ([0, 0, 0, 0], [31, 30, 0, 0], [1]),  # over 15 subscribers' mean of two events
        ([11, 11, 11, 11], [11, 11, 11, 11], []),  # over a tenth of the slot
        ([0, 0, 0, 0], [np.nan] * 4, []),
    ],
)
def test_cell_slot_keeps_its_release_after_a_small_revision(subscriber_changes, activity_changes, expected):
    released = {"subscribers": np.full((1, 4), 100.0), "activity": np.full((1, 4), 200.0)}
    current = {
        "subscribers": released["subscribers"] + subscriber_changes,
        "activity": released["activity"] + activity_changes,
    }
    assert np.flatnonzero(compute_retention_mask(released, current)).tolist() == expected


def test_cell_slot_is_revised_when_it_gains_its_bytes():
    released = {"subscribers": np.full((1, 2), 100.0), "activity": np.full((1, 2), 200.0)}
    released["bytes"] = np.array([[0, 1e9]])
    current = released | {"bytes": np.array([[1e9, 1.01e9]])}
    assert compute_retention_mask(released, current).tolist() == [[False, True]]


def test_released_slot_expires_with_the_current_one(tmp_path):
    namespace, table = create_namespace(tmp_path / "store.db"), curves.CurveTable("grid", "activity")
    for slot, suffixes in ((1, ["", ":released"]), (1009, [""])):
        fields, transaction = {f"{slot}:0{suffix}": b"rows" for suffix in suffixes}, Transaction()
        curves.write_actuals(namespace, transaction, table, fields, replace=slot == 1)
        namespace.store.commit(transaction)
    assert namespace.store.list_fields(table.build_key(namespace, curves.ACTUALS_KEY)) == [b"1009:0"]


def test_chains_are_revised_when_over_one_percent_has_moved():
    released = np.array([5000, 5000], np.uint32)
    assert [should_revise_chains(released, released + np.array([n, -n])) for n in (50, 51)] == [False, True]


@pytest.mark.parametrize(
    ("value", "subscribers", "is_retained"), [(99.0, 39, True), (89.0, 39, False), (99.0, 24, False)]
)
def test_zones_and_flows_keep_their_release_after_a_small_revision(value, subscribers, is_retained):
    def revise(release, value, subscribers):
        properties = {"areas": ["a"], "between": [], "latitude": 45, "longitude": 9}
        zone = {"id": "z", "properties": properties | {"activity": value, "subscribers": subscribers}}
        flow = {"from": "z", "to": "z", "strength": value, "subscribers": subscribers}
        return revise_zone_release(release, [zone], [flow])

    first = revise(None, 100.0, 40)
    assert revise(first, value, subscribers) == (first if is_retained else revise(None, value, subscribers))
