import numpy as np
import pytest

from celltide.store.serialization import deserialize_arrays, serialize_arrays
from models.demographics import predictor as predictor_module
from models.demographics.evaluation import (
    ClassificationScore,
    compute_topology_bands,
    format_band_name,
    mask_validation_labels,
    score_method,
)
from models.demographics.features import PaperFeatureModel, append_log_features
from models.demographics.graph import DynamicGraph
from models.demographics.population import AttributedGraph, PredictionBasis, classify_ages
from models.demographics.predictor import METHODS, AttributePredictor
from models.demographics.softmax import SoftmaxClassifier
from tests.support import demographics_oracle


def score_methods(*methods, classes=4, **options):
    population, truth, seeds = demographics_oracle.generate_population(classes=classes, **options)
    return [score_method(population, seeds, truth, classes, method) for method in methods]


def test_age_groups_are_half_open():
    assert list(classify_ages(np.array([24, 25, 34, 35, 49, 50, np.nan]))) == [0, 1, 1, 2, 2, 3, -1]


def test_default_beats_both_of_its_sources_and_is_calibrated():
    learned, *paper_scores = score_methods("learned", "ml", "rdif", "ml+rdif", telling=0.7, size=6000)
    assert learned.accuracy > max(paper.accuracy for paper in paper_scores) + 0.03
    assert learned.calibration_error < 0.03
    assert (
        learned.compute_pps_accuracy(1 / 8)
        > learned.compute_pps_accuracy(1 / 2)
        > learned.compute_pps_accuracy(1)
    )


def test_default_learns_from_heterophilous_edges():
    learned, diffusion = score_methods("learned", "rdif", shift=2)
    assert learned.accuracy > 0.55 > 0.35 > diffusion.accuracy


def test_default_has_low_confidence_on_an_uninformative_graph():
    (learned,) = score_methods("learned", classes=2, share=0, seeds=0.5)
    assert learned.probabilities.max(axis=1).mean() < 0.54


def test_default_does_not_depend_on_the_order_of_nodes():
    population, _, seeds = demographics_oracle.generate_population(800, telling=0.5)
    order = np.random.default_rng(0).permutation(800)
    row, neighbour, _ = population.graph.get_edges(population.graph.nodes)
    shuffled = AttributedGraph(DynamicGraph(), 6)
    shuffled.set_features(order, population.features[:800])
    shuffled.graph.update_edges(order[row], order[neighbour])
    expected = AttributePredictor(population, 4).fit(seeds).predict(np.arange(800)).probabilities
    actual = AttributePredictor(shuffled, 4).fit(seeds[np.argsort(order)]).predict(order).probabilities
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(("classes", "use_svm"), [(2, False), (2, True), (4, False)])
def test_feature_models_learn_the_informative_variable(classes, use_svm):
    population, truth, _ = demographics_oracle.generate_population(1200, classes, telling=2)
    features = population.features[:1200]
    probabilities = (
        PaperFeatureModel(classes, use_svm).fit(features[:600], truth[:600]).predict(features[600:])
    )
    assert np.mean(probabilities.argmax(axis=1) == truth[600:]) > 0.7
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)


def test_preprocessing_puts_the_log_beside_each_variable():
    assert append_log_features(np.array([[0.0, 99]])).tolist() == [[0, 99, 0, 2]]


def test_combined_method_diffuses_the_feature_model_probabilities():
    population, _, seeds = demographics_oracle.generate_population(300, telling=1)
    graph, is_seed = population.graph, seeds >= 0
    features = population.features[:300]
    model_probabilities = PaperFeatureModel(4).fit(features[is_seed], seeds[is_seed]).predict(features)
    row, neighbour, _ = graph.get_edges(graph.nodes)
    matrix = demographics_oracle.build_adjacency_matrix(
        dict.fromkeys(zip(row, neighbour, strict=True), 1), 300, 100
    )
    expected = demographics_oracle.solve_diffusion(
        matrix, np.where(is_seed[:, None], np.eye(4)[seeds], model_probabilities)
    )
    predictions = AttributePredictor(population, 4, "ml+rdif").fit(seeds).predict(graph.nodes)
    reached = predictions.basis == PredictionBasis.GRAPH
    assert reached.sum() > 200
    np.testing.assert_allclose(predictions.probabilities[reached], expected[reached], atol=1e-3)


@pytest.mark.parametrize("method", ["learned", "rdif", "ml+rdif"])
def test_hubs_and_seedless_components_fall_back_on_features_if_they_are_clients(method):
    population = AttributedGraph(DynamicGraph(max_degree=3), 1)
    population.set_features(np.arange(9), np.ones((9, 1)), np.arange(9) != 8)
    population.graph.update_edges([0, 2, 4, 4, 4, 4, 7], [1, 3, 0, 2, 5, 6, 8])
    labels = np.array([0, -1, 1, -1, -1, -1, -1, -1, -1])
    predictions = AttributePredictor(population, 2, method).fit(labels).predict(np.arange(9))
    assert list(predictions.basis) == [PredictionBasis.LABEL, PredictionBasis.GRAPH] * 2 + [
        PredictionBasis.FEATURES
    ] * 4 + [PredictionBasis.NONE]
    assert list(predictions.classes[[0, 1, 2, 3, 8]]) == [0, 0, 1, 1, -1]


@pytest.mark.parametrize("method", METHODS)
def test_no_labels_give_no_predictions(method):
    population, _, seeds = demographics_oracle.generate_population(60)
    predictor, nodes = AttributePredictor(population, 4, method), population.graph.nodes
    for labels, basis in ((np.full(60, -1), False), (seeds, True), (np.full(60, -1), False)):
        predictor.set_labels(nodes, labels)
        predictor.partial_fit()
        assert predictor.predict(nodes).basis.any() == basis


@pytest.mark.parametrize("method", ["learned", "ml+rdif"])
def test_partial_fit_reports_all_affected_nodes_and_agrees_with_a_full_pass(method, monkeypatch):
    for name in ("_REFIT_LABELS", "_REFIT_NEIGHBOURHOODS", "_REFIT_FEATURES"):
        monkeypatch.setattr(predictor_module, name, np.inf)
    size, rng = 10_000, np.random.default_rng(2)
    population, _, seeds = demographics_oracle.generate_population(size, telling=0.5, max_degree=14)
    graph = population.graph
    incremental, single_pass = (AttributePredictor(population, 4, method).fit(seeds) for _ in range(2))
    published, affected_counts = incremental.predict(graph.nodes).probabilities, []
    for _ in range(100):
        a, b, c, d = rng.choice(size, (4, 1), replace=False)
        removed_neighbours = graph.neighbours[graph.get_arena_indices(b)][:1]
        changed = graph.update_edges(
            [*a, *b[: len(removed_neighbours)]],
            [*b, *removed_neighbours],
            np.array([1, 0])[: 1 + len(removed_neighbours)],
        )
        incremental.set_labels(c, rng.integers(-1, 4, size=1))
        incremental.partial_fit(changed, population.set_features(d, 2 * population.features[d]))
        nodes = incremental.affected_nodes
        published[nodes] = incremental.predict(nodes).probabilities
        affected_counts.append(len(nodes))
    single_pass.set_labels(graph.nodes, incremental.labels[:size])
    single_pass.partial_fit(graph.nodes, graph.nodes)
    expected = single_pass.predict(graph.nodes)
    assert np.abs(published - expected.probabilities).max() < 0.02
    assert np.mean(published.argmax(axis=1) == expected.classes) >= 0.999
    assert np.mean(affected_counts) < size / 5


@pytest.mark.parametrize(("method", "classes"), [("learned", 4), ("svm", 2), ("ml+rdif", 4)])
def test_saved_weights_predict_some_nodes_as_the_fit_did_without_learning(method, classes, monkeypatch):
    population, _, seeds = demographics_oracle.generate_population(300, classes, telling=1, max_degree=12)
    predictor, nodes = AttributePredictor(population, classes, method).fit(seeds), np.arange(0, 300, 7)
    expected = predictor.predict(nodes)
    weights = deserialize_arrays(serialize_arrays(predictor.export_weights()))
    for model_class in (SoftmaxClassifier, PaperFeatureModel):
        monkeypatch.delattr(model_class, "fit")
    actual = AttributePredictor(population, classes, method).resume(seeds, weights, nodes).predict(nodes)
    assert PredictionBasis.FEATURES in expected.basis
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-5)


def test_weights_are_refitted_after_enough_label_changes():
    population, truth, seeds = demographics_oracle.generate_population(1000)
    predictor, nodes = AttributePredictor(population, 4).fit(seeds), population.graph.nodes
    predictor.set_labels(nodes[:300], truth[:300])
    predictor.partial_fit()
    expected = AttributePredictor(population, 4).fit(predictor.labels[:1000]).predict(nodes)
    np.testing.assert_array_equal(predictor.predict(nodes).probabilities, expected.probabilities)


def test_metrics_equal_hand_computed_values():
    probabilities = np.array([[0.9, 0.1], [0.6, 0.4], [0.6, 0.4], [0.2, 0.8]])
    result = ClassificationScore(np.arange(4), np.array([0, 0, 1, 1]), probabilities, np.array([0.5, 0.5]))
    assert (result.accuracy, result.balanced_accuracy, result.auc) == (0.75, 0.75, 0.875)
    assert result.calibration_error == pytest.approx((0.1 + 0.2 + 0.2) / 4)
    assert result.compute_pps_accuracy(0.5) == 1
    assert result.compute_accuracy_by_group(result.true_classes) == {0: (2, 1.0), 1: (2, 0.5)}


def test_accuracy_rises_with_seeds_among_the_neighbours():
    population, truth, _ = demographics_oracle.generate_population()
    seeds = mask_validation_labels(truth, 0.8)
    result = score_method(population, seeds, truth, 4, "rdif")
    by_seeds = result.compute_accuracy_by_group(
        compute_topology_bands(population, seeds, result.nodes)["seeds"]
    )
    assert len(result.nodes) == 2400
    assert by_seeds[0][1] < by_seeds[1][1] < by_seeds[4][1]
    assert [format_band_name("degree", 3), format_band_name("seeds", 1), format_band_name("seeds", 4)] == [
        "3-5",
        "1",
        "4+",
    ]
