"""The report's charts, maps and page."""

import re
from html import escape, unescape

import numpy as np
import pytest
import shapely

from streams.outputs.report import charts, maps
from streams.outputs.report.markup import render_table
from streams.outputs.report.page import render_page
from streams.outputs.report.section import Section

TRIANGLE = {"type": "Polygon", "coordinates": [[[9, 45], [9.1, 45], [9.1, 45.1], [9, 45]]]}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ['<b a="', r"_$\x$ 東京"])
def test_user_text_stays_text_in_every_figure(name):
    series, axis_labels = {name: [1], "b": [2]}, {"x_label": name, "y_label": name}
    bar_labels = {"category_label": name, "value_label": name}
    section = Section(name, name, {name: name}, name, [name], missing_inputs=[(name, name)])
    for body, expected_count in (
        (charts.render_bar_chart([name], series, **bar_labels), 4),
        (charts.render_bar_chart([name, name * 40], {name: [1, 2]}, horizontal=True, **bar_labels), 3),
        (charts.render_line_chart([name], {name: [1], "b": [np.nan]}, **axis_labels), 4),
        (charts.render_pyramid([name], series, **bar_labels), 4),
        (charts.render_heatmap([[1]], [name], [name], value_label=name, **axis_labels), 5),
        (render_table([name], [[name]]), 2),
        (maps.render_choropleth([TRIANGLE], [np.nan], value_label=name, points=[(name, (9.05, 45.02))]), 2),
    ):
        assert [unescape(text) for text in re.findall(r">([^<]+)<", body)].count(name) == expected_count
        section.add_figure(name, name, body)
    html = render_page(name, [section])
    assert escape(name) in html and "<b a" not in html


def test_a_map_of_10000_squares_is_small():
    x, y = np.indices((100, 100)).reshape(2, -1) * 0.003 + [[9], [45]]
    squares = [square.__geo_interface__ for square in shapely.box(x, y, x + 0.003, y + 0.003)]
    values = np.random.default_rng(0).lognormal(size=len(squares))
    assert len(maps.render_choropleth(squares, values, value_label="Events")) < 200_000
