"""Age and gender from one subscriber's calling features alone.

The paper's models: for two classes an L1 logistic regression or a linear SVM, with a grid search over C
and the k best variables; for more, a multinomial logistic regression. The SVM, which the paper uses for
gender alone, serves any number of classes.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from models.demographics.population import AttributedGraph
from models.demographics.softmax import SoftmaxClassifier, softmax
from models.state import export_state, import_state

C_GRID = (0.1, 0.3, 1, 3, 10)
K_GRID = (10, 30, 100)
_MAX_TRAINING_ROWS, _MAX_SEARCH_ROWS = 200_000, 10_000
_MIN_LABELS_PER_CLASS = 4
# LIBLINEAR's default. A tenth of it takes ten times as long, and is no more accurate.
_L1_TOLERANCE = 0.01
_WEIGHTS_PREFIX = "/features"


def append_log_features(features: np.ndarray) -> np.ndarray:
    """Return the columns of `features` (rows, variables), followed by log10(x + 1) of each."""
    return np.hstack([features, np.log10(features + 1)], dtype=np.float64)


def compute_log_features(features: np.ndarray) -> np.ndarray:
    """Return ln(x + 1) of `features`. Without AVX-512, `np.log1p` is several times slower."""
    return np.log(features + 1)


def subsample_rows(rows: np.ndarray, limit: int) -> np.ndarray:
    """Return at most `limit` of `rows`, evenly spaced."""
    return rows if len(rows) <= limit else rows[np.linspace(0, len(rows) - 1, limit).astype(np.int64)]


class CalibratedFeatureModel:
    """The default method's feature model, which shrinks to the class shares when labels are few."""

    STATE_FIELDS = ("_classifier",)

    def __init__(self, class_count: int) -> None:
        self._class_count, self._classifier = class_count, SoftmaxClassifier(class_count, [])

    def fit(self, features: np.ndarray, labels: np.ndarray) -> Self:
        """Learn from non-negative `features` (rows, variables) and their class indices `labels` (rows,)."""
        self._classifier = SoftmaxClassifier(self._class_count, [features.shape[1]])
        self._classifier.fit(compute_log_features(features), labels)
        return self

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return probabilities (rows, classes) for `features` (rows, variables)."""
        return self._classifier.predict(compute_log_features(features))


class PaperFeatureModel:
    """The paper's model; or a `CalibratedFeatureModel`, if the labels are too few to split for validation.

    It keeps the fitted pipeline as arrays, so that a saved model predicts without scikit-learn.
    """

    STATE_FIELDS = ("_uses_fallback", "_fallback", "_calibrator", "_scaling", "_weights", "_bias", "_classes")

    def __init__(self, class_count: int, use_svm: bool = False) -> None:
        self._class_count, self._use_svm, self._uses_fallback = class_count, use_svm, False
        self._fallback, self._calibrator = (
            CalibratedFeatureModel(class_count),
            SoftmaxClassifier(class_count, []),
        )
        self._scaling = self._weights = self._bias = np.zeros(0)
        self._classes: np.ndarray = np.zeros(0)

    def fit(self, features: np.ndarray, labels: np.ndarray) -> Self:
        """Learn from non-negative `features` (rows, variables) and their class indices `labels` (rows,)."""
        counts = np.unique_counts(labels).counts
        self._uses_fallback = bool(
            len(counts) < 2 or counts.min() < _MIN_LABELS_PER_CLASS or not features.shape[1]
        )
        if self._uses_fallback:
            self._fallback.fit(features, labels)
            return self
        # Sorted by content, so that the split does not depend on the order in which subscribers appeared.
        order = subsample_rows(np.lexsort([labels, *features.T]), _MAX_TRAINING_ROWS)
        inputs, labels = append_log_features(features[order]), labels[order]
        with warnings.catch_warnings():
            # A constant variable has no F score, and a losing grid point need not converge.
            warnings.simplefilter("ignore")
            if self._use_svm or self._class_count == 2:
                pipeline = _run_grid_search(inputs, labels, self._use_svm)
            else:
                pipeline = _fit_multinomial(inputs, labels)
        scaler, classifier = pipeline[0], pipeline[-1]
        self._scaling = np.array([scaler.scale_, scaler.min_])
        self._weights = (
            pipeline[1].inverse_transform(classifier.coef_) if len(pipeline) > 2 else classifier.coef_
        )
        self._bias, self._classes = classifier.intercept_, classifier.classes_
        if self._use_svm:  # an SVM gives margins, and PPS needs probabilities: Platt scaling
            margins = self._compute_margins(inputs)
            self._calibrator = SoftmaxClassifier(self._class_count, [margins.shape[1]]).fit(margins, labels)
        return self

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return probabilities (rows, classes) for `features` (rows, variables)."""
        if self._uses_fallback:
            return self._fallback.predict(features)
        margins = self._compute_margins(append_log_features(features))
        if self._use_svm:
            return self._calibrator.predict(margins)
        if len(self._classes) == 2:  # the one margin is the second class's log odds
            margins = np.column_stack([np.zeros(len(margins)), margins])
        return softmax(margins) @ np.eye(self._class_count)[self._classes]

    def _compute_margins(self, inputs: np.ndarray) -> np.ndarray:
        scale, offset = self._scaling
        return (inputs * scale + offset).clip(0, 1) @ self._weights.T + self._bias


class LazyFeatureModel:
    """A `model` with the state in `weights`, or else fitted on first use to `labels`.

    `labels` are the classes of the nodes `clients` of `population`.
    """

    def __init__(
        self,
        model: CalibratedFeatureModel | PaperFeatureModel,
        population: AttributedGraph,
        clients: np.ndarray,
        labels: np.ndarray,
        weights: Mapping[str, np.ndarray],
    ) -> None:
        self._model, self._population, self._clients, self._labels = model, population, clients, labels
        self._is_fitted = any(name.startswith(_WEIGHTS_PREFIX) for name in weights)
        if self._is_fitted:
            import_state(model, _WEIGHTS_PREFIX, weights)

    def get_model(self) -> CalibratedFeatureModel | PaperFeatureModel | None:
        """Return the fitted model, or None if it has no training rows."""
        if not self._is_fitted and len(self._labels):
            self._model.fit(self._population.features[self._clients], self._labels)
            self._is_fitted = True
        return self._model if self._is_fitted else None

    def export_weights(self) -> dict[str, np.ndarray]:
        """Return the constructor's `weights` for this model, which are empty until it is fitted."""
        return export_state(self._model, _WEIGHTS_PREFIX) if self._is_fitted else {}


def _run_grid_search(inputs: np.ndarray, labels: np.ndarray, use_svm: bool) -> Any:
    """Choose C and k on a 70/30 split of a sample, then fit to all the rows."""
    from sklearn.feature_selection import SelectKBest
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import MinMaxScaler
    from sklearn.svm import LinearSVC

    classifier = (
        LinearSVC(loss="hinge", dual=True, random_state=0)
        if use_svm
        else LogisticRegression(l1_ratio=1, solver="liblinear", tol=_L1_TOLERANCE, random_state=0)
    )
    pipeline = Pipeline(
        [("scale", MinMaxScaler(clip=True)), ("best", SelectKBest()), ("classify", classifier)]
    )
    grid = {"classify__C": C_GRID, "best__k": sorted({min(k, inputs.shape[1]) for k in K_GRID})}
    row_count = min(len(labels), _MAX_SEARCH_ROWS)
    validation_count = math.ceil(0.3 * row_count)
    split = StratifiedShuffleSplit(
        1, test_size=validation_count, train_size=row_count - validation_count, random_state=0
    )
    return GridSearchCV(pipeline, grid, cv=split).fit(inputs, labels).best_estimator_


def _fit_multinomial(inputs: np.ndarray, labels: np.ndarray) -> Any:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MinMaxScaler

    classifier = LogisticRegression(C=10, solver="newton-cholesky")
    return make_pipeline(MinMaxScaler(clip=True), classifier).fit(inputs, labels)
