"""Reaction-diffusion against the paper's 30 iterations in SciPy, on simulated graphs of the paper's sizes.

python -m benchmarks.diffusion          the client network: 3.2M nodes, 6.5M edges
python -m benchmarks.diffusion --full   the whole network: 72M nodes, 125M edges (needs about 7 GB)
"""

import argparse
import resource
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from models.demographics.arrays import iter_node_chunks
from models.demographics.diffusion import ReactionDiffusion
from models.demographics.graph import DynamicGraph
from models.demographics.population import AttributedGraph
from models.demographics.predictor import AttributePredictor
from models.demographics.topology import UNREACHED, SeedDistance

CLASS_COUNT = 4
FEATURE_COUNT = 45
CLIENT_NETWORK_SIZE = 3_225_538, 6_484_571, 349_542
FULL_NETWORK_SIZE = 71_949_815, 125_433_585, 493_871
REFRESH_COUNT = 9


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """Return the result of `function`, and the CPU seconds that it took."""
    started_at = time.process_time()
    return function(), time.process_time() - started_at


class SyntheticGraphGenerator:
    """Nodes in random order, with heavy-tailed degrees and 40% of edges forced within a class."""

    def __init__(self, nodes: int, seeds: int) -> None:
        self.rng = np.random.default_rng(0)
        self.node_count = nodes
        self._node_of_rank = self.rng.permutation(np.arange(nodes, dtype=np.int32))
        self.true_classes = np.empty(nodes, np.int8)
        self.true_classes[self._node_of_rank] = np.arange(nodes, dtype=np.int32) % CLASS_COUNT
        self.seeds = np.sort(self.rng.choice(nodes, seeds, replace=False)).astype(np.int32)
        self.labels = np.full(nodes, -1, np.int8)
        self.labels[self.seeds] = self.true_classes[self.seeds]

    def sample_edges(self, count: int, cover: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the endpoints of `count` random edges. With `cover`, every node has at least one."""
        a, b = (self._sample_ranks(count) for _ in range(2))
        if cover:
            a[: self.node_count] = np.arange(self.node_count, dtype=np.int32)
        is_same_class = self.rng.random(count, np.float32) < 0.4
        b[is_same_class] += a[is_same_class] % CLASS_COUNT - b[is_same_class] % CLASS_COUNT
        return self._node_of_rank[a], self._node_of_rank[b]

    def _sample_ranks(self, count: int) -> np.ndarray:
        return (self.rng.random(count) ** 2 * (self.node_count - CLASS_COUNT)).astype(np.int32)


def run_scipy_baseline(graph: DynamicGraph, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the paper's loop's result for `graph` and `labels`, and its CPU seconds without set-up."""
    row, column, _ = graph.get_edges(graph.nodes)
    weights = 0.5 / graph.strength[row].astype(np.float64)
    walk = sparse.csr_array(
        (weights, (row.astype(np.int32), column)), shape=(graph.node_count, graph.node_count)
    )
    initial = np.where(labels[:, None] >= 0, np.eye(CLASS_COUNT)[labels], 1 / CLASS_COUNT)

    def run_iterations() -> np.ndarray:
        g, reaction = initial, 0.5 * initial
        for _ in range(30):
            g = walk @ g
            g += reaction
        return g

    return time_call(run_iterations)


def solve_diffusion(
    graph: DynamicGraph, generator: SyntheticGraphGenerator, **options: float
) -> ReactionDiffusion:
    diffusion = ReactionDiffusion(graph, CLASS_COUNT, **options)
    diffusion.set_initial_probabilities(
        generator.seeds, np.eye(CLASS_COUNT)[generator.labels[generator.seeds]]
    )
    diffusion.update_solution(graph.nodes)
    return diffusion


def compute_agreement(
    graph: DynamicGraph,
    generator: SyntheticGraphGenerator,
    diffusion: ReactionDiffusion,
    expected: np.ndarray,
) -> float:
    """Return the fraction of reached nodes to which `diffusion` and `expected` give the same class."""
    reached = np.flatnonzero(SeedDistance(graph, generator.labels).hops < UNREACHED)
    return float(
        np.mean(
            diffusion.get_centred_probabilities(reached).argmax(axis=1) == expected[reached].argmax(axis=1)
        )
    )


def build_graph(nodes: int, edges: int, seeds: int) -> tuple[SyntheticGraphGenerator, DynamicGraph]:
    generator, graph = SyntheticGraphGenerator(nodes, seeds), DynamicGraph()
    new_edges = generator.sample_edges(edges, cover=True)
    _, seconds = time_call(lambda: graph.update_edges(*new_edges))
    print(f"{nodes:,} nodes, {graph.degree.sum() // 2:,} edges, {seeds:,} seeds: built in {seconds:.2f} s")
    return generator, graph


def warm_up_kernels() -> None:
    """Load or compile the kernels, which is no part of a solve."""
    generator, graph = SyntheticGraphGenerator(2000, 200), DynamicGraph()
    graph.update_edges(*generator.sample_edges(4000, cover=True))
    solve_diffusion(graph, generator)


def measure_client_network() -> None:
    generator, graph = build_graph(*CLIENT_NETWORK_SIZE)
    expected, baseline = run_scipy_baseline(graph, generator.labels)
    diffusion, cold = time_call(lambda: solve_diffusion(graph, generator))
    print(f"30 SciPy iterations       {baseline:7.3f} s")
    print(f"cold solve                {cold:7.3f} s  {baseline / cold:5.1f}x faster (goal 4x)")
    print(f"  same class as SciPy     {compute_agreement(graph, generator, diffusion, expected):.4%}")

    batches = [generator.sample_edges(CLIENT_NETWORK_SIZE[1] // 1000) for _ in range(REFRESH_COUNT)]
    warm = np.mean(
        [
            time_call(lambda: diffusion.update_solution(graph.update_edges(*new_edges)))[1]  # noqa: B023
            for new_edges in batches
        ]
    )
    print(f"refresh, 0.1% new edges   {warm:7.3f} s  {baseline / warm:5.1f}x faster (goal 50x)")
    exact = solve_diffusion(graph, generator, tolerance=1e-5).get_centred_probabilities(graph.nodes)
    print(
        f"  same class as cold      {compute_agreement(graph, generator, diffusion, exact):.4%} (goal 99.9%)"
    )
    measure_default_method(generator, graph, baseline)


def measure_default_method(generator: SyntheticGraphGenerator, graph: DynamicGraph, baseline: float) -> None:
    """Time the default method on `graph`, including the probabilities of every affected node."""
    population = AttributedGraph(graph, FEATURE_COUNT)
    for nodes in iter_node_chunks(graph.nodes):
        population.set_features(nodes, 100 * generator.rng.random((len(nodes), FEATURE_COUNT), np.float32))
    predictor, fit = time_call(lambda: AttributePredictor(population, CLASS_COUNT).fit(generator.labels))
    _, predict = time_call(lambda: predictor.predict(graph.nodes))
    print(f"default method, cold      {fit + predict:7.3f} s  {baseline / (fit + predict):5.1f}x (no goal)")
    new_edges = generator.sample_edges(CLIENT_NETWORK_SIZE[1] // 1000)
    answers, warm = time_call(
        lambda: predictor.predict(predictor.partial_fit(graph.update_edges(*new_edges)).affected_nodes)
    )
    affected = len(answers.basis) / graph.node_count
    print(
        f"  refresh, 0.1% new edges {warm:7.3f} s  {baseline / warm:5.1f}x, {affected:.0%} of nodes rescored"
    )


def measure_full_network() -> None:
    generator, graph = build_graph(*FULL_NETWORK_SIZE)
    started_at = time.perf_counter()
    diffusion, cold = time_call(lambda: solve_diffusion(graph, generator))
    print(f"cold solve {cold:.1f} s of CPU, {time.perf_counter() - started_at:.1f} s of wall time")
    sample = generator.rng.integers(graph.node_count, size=1_000_000)
    accuracy = np.mean(
        diffusion.get_centred_probabilities(sample).argmax(axis=1) == generator.true_classes[sample]
    )
    print(f"correct class for {accuracy:.1%} of a sample (chance 25%)")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--full", action="store_true", help="solve the whole network once")
    run = measure_full_network if parser.parse_args().full else measure_client_network
    warm_up_kernels()
    run()
