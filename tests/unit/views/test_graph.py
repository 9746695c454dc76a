import numpy as np
import pytest

from streams.storage.snapshot import read_min_reader_positions
from streams.views.activity import ActivityView
from streams.views.edge_details import EdgeDetailView
from streams.views.graph import GraphView
from tests.support.engine_harness import StreamHarness, create_namespace, make_record

SHARD_SETS = ([0, 2], [1])


def make_calls(start):
    return [
        make_record(600 * i, f"s{i % 17}", f"s{(i % 17 + 1 + i % 5) % 17}", cell=f"c{i % 4 + start}")
        for i in range(start, start + 80)
    ]


def describe_subscribers(graph):
    details, result = graph.get_view(EdgeDetailView), {}
    for node in np.flatnonzero(graph.is_active()):
        nodes = np.array([node])
        edges = details.get_node_edges(nodes)[1]
        edges = edges[np.argsort(graph.pseudonyms[graph.edge_contact[edges]])]
        arrays = (
            graph.get_features(nodes),
            graph.pseudonyms[graph.edge_contact[edges]],
            graph.edge_counts[edges],
            details.edge_periods[edges],
            details.get_edge_active_days(edges),
        )
        result[graph.pseudonyms[node]] = [array.tolist() for array in arrays]
    return result


@pytest.fixture
def stream(tmp_path):
    return StreamHarness(create_namespace(tmp_path / "db")).apply_records(make_calls(0)).commit()


def test_graph_views_of_disjoint_shards_partition_the_subscribers(stream):
    namespace = stream.namespace
    stream.apply_records(make_calls(80)).commit()
    views = [GraphView(namespace, EdgeDetailView, shard_ids=ids) for ids in SHARD_SETS]
    first, second = map(describe_subscribers, views)
    assert first and second and len(first) + len(second) == 17
    assert first | second == describe_subscribers(GraphView(namespace, EdgeDetailView))


def test_activity_views_of_disjoint_shards_sum_to_the_total(stream):
    def sum_counts(view):
        return sum(view.get_cell_activity(day)["counts"].sum() for day in view.list_days())

    counts = [sum_counts(ActivityView(stream.namespace, shard_ids=ids)) for ids in SHARD_SETS]
    assert all(counts) and sum(counts) == sum_counts(ActivityView(stream.namespace))


def test_a_reader_retains_only_the_changelog_of_its_shards(stream):
    ActivityView(stream.namespace, follower="test", shard_ids=[1])
    assert [position > 1 for position in read_min_reader_positions(stream.namespace)] == [True, False, True]


def test_a_view_of_some_subscribers_has_their_whole_state(stream):
    expected = describe_subscribers(GraphView(stream.namespace, EdgeDetailView))
    subscribers = np.array(list(expected)[::3])
    graph = GraphView(stream.namespace, EdgeDetailView, subscribers=subscribers)
    assert describe_subscribers(graph) == {subscriber: expected[subscriber] for subscriber in subscribers}


def test_sums_copied_from_the_shards_equal_those_of_the_history(stream):
    stream.apply_records(make_calls(80)).commit()
    copied, summed = GraphView(stream.namespace), GraphView(stream.namespace, EdgeDetailView)
    assert copied.edge_counts.sum() and copied.edge_counts.tolist() == summed.edge_counts.tolist()
    assert copied.get_features(np.arange(17)).tolist() == summed.get_features(np.arange(17)).tolist()
    with pytest.raises(KeyError, match="EdgeDetailView"):
        copied.get_view(EdgeDetailView)
