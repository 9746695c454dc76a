"""The values that the report's figures show."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.demographics.graph import DynamicGraph
from streams.jobs.activity.report import add_levels
from streams.jobs.closeness.report import add_protocol
from streams.jobs.demographics import report_ages
from streams.jobs.report import build_report
from streams.outputs.report import charts
from streams.outputs.report.section import Section
from tests.support.engine_harness import create_namespace, ingest_records, make_record


@pytest.fixture
def section():
    return Section("Title", "Summary.")


@pytest.fixture
def chart_arguments(monkeypatch):
    """The positional arguments of each heatmap and pyramid, which are not drawn."""
    calls = []
    for name in ("render_heatmap", "render_pyramid"):
        monkeypatch.setattr(charts, name, lambda *args, **kwargs: calls.append(args))
    return calls


def test_links_by_age_counts_each_link_once(section, chart_arguments):
    graph, years = DynamicGraph(), np.repeat([20.0, 21.0], 20)
    # 19 links among the younger, 4 among the older, and 20 between them.
    graph.update_edges(np.r_[0:19, 20:24, 0:20], np.r_[1:20, 21:25, 20:40])
    report_ages.add_age_matrices(section, graph, years)
    (observed,), (ratios,), (expected,) = chart_arguments
    np.testing.assert_array_equal(observed, [[19, np.nan], [20, 4]])
    np.testing.assert_allclose(expected, [[43 / 4, np.nan], [43 / 2, 43 / 4]])
    np.testing.assert_allclose(ratios, observed / expected)
    assert re.match(r"43 links .* 23 of them are within one band", section.figures[0].caption)


def test_the_pyramid_shows_everyone(section, chart_arguments):
    rng = np.random.default_rng(0)
    years, gender = rng.gamma(4, 6, 399).round() + 16, rng.integers(2, size=399)
    report_ages.add_pyramid(section, years, gender)
    ((names, sides),) = chart_arguments
    assert [counts.sum() for counts in sides.values()] == np.bincount(gender).tolist()
    assert len(names) >= 4 and np.min(list(sides.values())) > 15


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(0, 600))
def test_age_bands_hold_everyone_in_disclosable_groups(seed, person_count):
    rng = np.random.default_rng(seed)
    years, groups = rng.gamma(3, 9, person_count).round(), rng.integers(-1, 2, person_count)
    years[::7] = np.nan
    banding = report_ages.build_age_bands(years, groups, (5, 10, 20))
    if banding is None:
        assert person_count < 300
        return
    bands, names = banding
    assert ((bands >= 0) == (np.isfinite(years) & (groups >= 0))).all()
    for index, name in enumerate(names):
        bounds = [int(bound) for bound in re.findall(r"\d+", name)]
        low, high = (0, bounds[0] - 1) if "<" in name else (bounds[0], np.inf) if "+" in name else bounds
        assert low <= years[bands == index].min() and years[bands == index].max() <= high
        assert np.bincount(groups[bands == index], minlength=2).min() > 15


@pytest.mark.parametrize(
    ("rule", "expected_text"),
    [
        ("auto", "chosen to make about 71% of all readings low and 11% high"),
        ("per-area", "chosen to split its readings into thirds"),
        ("15,25", "areas are low 50% of the time and high 20%. The paper found 71% and 11%"),
    ],
)
def test_level_shares_are_a_finding_only_under_fixed_thresholds(
    section, chart_arguments, rule, expected_text
):
    add_levels(section, np.broadcast_to(np.diag([5, 3, 2]), (8, 3, 3, 3)), rule)
    caption = section.figures[0].caption
    assert expected_text in caption
    assert ("not a finding" in caption) == (rule != "15,25")


def test_the_f_measure_is_shown_with_its_weight(section):
    scores = {"matched": 2, "tries": 4, "precision": 0.5, "recall": 1.0, "f_measure": 26 * 0.5 / 13.5}
    add_protocol(section, [{"model": "default", **scores}])
    (figure,) = section.technical_figures
    assert re.findall(r">([^<]+)</t[hd]>", figure.body)[5::6] == ["F (B = 5)", "0.96"]
    assert "B = 5" in figure.caption


def test_a_missing_day_is_shown_and_named(tmp_path):
    namespace = create_namespace(tmp_path / "store.db", timezone="UTC")
    subscriber_counts = [20, 40, 0, 30, 3, 50, 17]
    records = [
        make_record(86400 * day + 43200 + index, f"a{index}", None, "data")
        for day, subscriber_count in enumerate(subscriber_counts)
        for index in range(subscriber_count)
    ]
    ingest_records(namespace, records)
    html = build_report(namespace)
    figure = re.search(r"Records counted each day.*?</figure>", html, re.DOTALL)[0]
    day_numbers = re.findall(r">(\d+)</text>\s*<text[^>]*>[A-Z][a-z]{2}<", figure)
    assert len(day_numbers) == 7
    assert re.search(rf"<li>There are no records at all for \w+ {day_numbers[2]} \w+\.</li>", html)
    assert re.search(rf"quietest day with no gap is \w+ {day_numbers[3]} \w+, with 30\.", figure)
    assert re.findall(r"> ([a-z ]+)</text>", figure) == ["no records", "too few to show"]
