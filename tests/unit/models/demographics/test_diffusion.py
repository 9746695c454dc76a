import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.demographics.diffusion import ReactionDiffusion
from models.demographics.evidence import LabelEvidence, compute_self_contribution
from models.demographics.graph import DynamicGraph
from models.demographics.topology import UNREACHED, SeedDistance, count_seed_neighbours
from tests.support import demographics_oracle

NODE_COUNT = 14
node = st.integers(0, NODE_COUNT - 1)
edge_changes = st.lists(st.tuples(node, node, st.sampled_from([0, 0, 1, 1, 2.5])), max_size=25)
steps = st.lists(
    st.tuples(edge_changes, st.dictionaries(node, st.integers(-1, 4), max_size=3)), min_size=1, max_size=6
)
property_settings = settings(max_examples=120, deadline=None, derandomize=True)


def iter_graph_states(steps, max_degree, weighted, class_count=5):
    """Yield after each step the graph, its dense adjacency matrix, the labels, and the changed nodes."""
    graph, edges, labels = DynamicGraph(max_degree, weighted), {}, np.full(NODE_COUNT, -1, np.int8)
    graph.ensure_nodes(NODE_COUNT)
    for changes, relabelled in steps:
        edges |= {(min(a, b), max(a, b)): w if weighted else w > 0 for a, b, w in changes}
        changed = graph.update_edges(*np.array(changes).reshape(-1, 3).T)
        for v, label in relabelled.items():
            labels[v] = min(label, class_count - 1)
        changed = np.union1d(changed, list(relabelled)).astype(np.int32)
        yield (
            graph,
            demographics_oracle.build_adjacency_matrix(edges, NODE_COUNT, max_degree),
            labels,
            changed,
        )


@property_settings
@given(steps, st.integers(2, 8), st.booleans(), st.integers(2, 5), st.sampled_from([0.1, 0.5, 0.9]))
def test_diffusion_equals_a_direct_solve_after_every_change(
    steps, max_degree, weighted, class_count, diffusion_rate
):
    diffusion = None
    for graph, matrix, labels, changed in iter_graph_states(steps, max_degree, weighted, class_count):
        diffusion = diffusion or ReactionDiffusion(graph, class_count, diffusion_rate, tolerance=1e-6)
        initial = demographics_oracle.build_initial_state(labels, class_count)
        diffusion.set_initial_probabilities(changed, initial[changed])
        diffusion.update_solution(changed)
        expected = np.where(
            matrix.any(axis=1)[:, None],
            demographics_oracle.solve_diffusion(matrix, initial, diffusion_rate),
            1 / class_count,
        )
        np.testing.assert_allclose(diffusion.predict_proba(graph.nodes), expected, atol=2e-5)


@property_settings
@given(steps, st.integers(2, 8))
def test_distance_and_seed_counts_stay_exact(steps, max_degree):
    distance = None
    for graph, matrix, labels, changed in iter_graph_states(steps, max_degree, weighted=False):
        distance = distance or SeedDistance(graph, labels)
        distance.update_distances(changed, labels)
        assert list(distance.hops[:NODE_COUNT]) == list(
            demographics_oracle.compute_seed_distances(matrix, labels).clip(max=UNREACHED)
        )
        assert list(count_seed_neighbours(graph, labels, graph.nodes)) == list(matrix @ (labels >= 0))


@property_settings
@given(steps, st.integers(3, 8), st.booleans())
def test_evidence_and_self_contributions_equal_transition_matrix_powers(steps, max_degree, weighted):
    evidence = None
    for graph, matrix, labels, changed in iter_graph_states(steps, max_degree, weighted):
        evidence = evidence or LabelEvidence(graph, 5)
        evidence.apply_changes(labels, changed)
        powers = np.array(
            [
                np.linalg.matrix_power(demographics_oracle.build_transition_matrix(matrix), k)
                for k in (1, 2, 3, 4)
            ]
        )
        expected = powers @ (labels[:, None] == np.arange(5))
        np.testing.assert_allclose(evidence.get_evidence(graph.nodes).transpose(0, 2, 1), expected, atol=0.02)
    seeds = np.flatnonzero(matrix.any(axis=1))[::2]
    contribution = compute_self_contribution(graph, seeds)
    np.testing.assert_allclose(contribution.return_probability, powers[:, seeds, seeds], atol=1e-6)
    np.testing.assert_allclose(
        contribution.reverse_probability,
        powers[:2, contribution.neighbour, seeds[contribution.seed_index]],
        atol=1e-6,
    )


def test_idempotent_edge_updates_report_no_changed_nodes():
    graph = DynamicGraph()
    assert list(graph.update_edges([0, 1], [1, 2])) == [0, 1, 2]
    assert list(graph.update_edges([1, 0, 3], [0, 2, 3], np.array([1, 0, 1]))) == []


def test_incremental_updates_agree_with_a_full_solve():
    size, rng = 20_000, np.random.default_rng(1)
    population, _, labels = demographics_oracle.generate_population(size, seeds=0.05, max_degree=12)
    graph, recomputed_counts = population.graph, []

    def solve_from_scratch(**options):
        diffusion = ReactionDiffusion(graph, 4, **options)
        diffusion.set_initial_probabilities(
            graph.nodes, demographics_oracle.build_initial_state(labels[: graph.node_count], 4)
        )
        diffusion.update_solution(graph.nodes)
        return diffusion

    diffusion, was_hub = solve_from_scratch(), graph.degree[:size] > 12
    labels = np.append(labels, np.full(1000, -1, np.int8))
    for kind in rng.integers(4, size=1000):
        v = rng.integers(size, size=1, dtype=np.int32)
        if kind == 0:
            changed = graph.update_edges(np.repeat(v, 3), rng.integers(graph.node_count + 1, size=3))
        elif kind == 1:
            removed_neighbours = graph.neighbours[graph.get_arena_indices(v)][:2]
            changed = graph.update_edges(np.repeat(v, len(removed_neighbours)), removed_neighbours, 0)
        else:
            changed = v if kind == 2 else rng.choice(np.flatnonzero(labels >= 0), 1).astype(np.int32)
            labels[changed] = rng.integers(-1, 4)
            diffusion.set_initial_probabilities(
                changed, demographics_oracle.build_initial_state(labels[changed], 4)
            )
        recomputed_counts.append(len(diffusion.update_solution(changed)))

    distance = SeedDistance(graph, labels)
    reached = np.flatnonzero(distance.hops < UNREACHED)
    is_same_class = diffusion.get_centred_probabilities(reached).argmax(axis=1) == solve_from_scratch(
        tolerance=1e-6
    ).get_centred_probabilities(reached).argmax(axis=1)
    assert (was_hub != (graph.degree[:size] > 12)).sum() > 10
    assert is_same_class.mean() >= 0.999
    assert np.mean(recomputed_counts) < size / 20


def test_label_propagates_along_a_long_path():
    graph = DynamicGraph()
    graph.update_edges(np.arange(40), np.arange(1, 41))
    diffusion = ReactionDiffusion(graph, 4)
    diffusion.set_initial_probabilities(np.array([0]), np.eye(4)[[2]])
    diffusion.update_solution(graph.nodes)
    assert set(diffusion.get_centred_probabilities(graph.nodes).argmax(axis=1)) == {2}


def test_non_convergent_diffusion_rate_is_rejected():
    with pytest.raises(ValueError, match="between 0 and 1"):
        ReactionDiffusion(DynamicGraph(), 4, diffusion_rate=1)
