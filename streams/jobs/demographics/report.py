"""The paper's observational study and accuracy tables, on the user's labelled subscribers.

The report may be forwarded, so groups small enough to identify a subscriber are suppressed.
"""

import numpy as np

from celltide.layout.demographics import CLASSES
from celltide.layout.features import FEATURE_NAMES
from celltide.namespace import Namespace
from celltide.privacy.disclosure import compute_disclosure_mask, is_disclosable
from models.demographics import study
from models.demographics.population import UNKNOWN_CLASS, classify_ages
from streams.engine.aggregates import CALLS_OUT
from streams.jobs.demographics import report_accuracy, report_ages
from streams.jobs.demographics.evaluation import MIN_LABELS, DemographicsDataset
from streams.jobs.demographics.labels import LOAD_LABELS_COMMAND, DemographicLabels
from streams.outputs.report import charts
from streams.outputs.report.markup import render_table
from streams.outputs.report.section import Section
from streams.views.graph import GraphView

GENDERS, AGE_GROUPS = report_ages.GENDER_LABELS, CLASSES["age"]
CITATION = (
    "C. Sarraute, J. Brea, J. Burroni and P. Blanc, “Inference of Demographic Attributes based on Mobile"
    " Phone Usage Patterns and Social Network Topology”, arXiv:1901.02932."
)
_MEASURE_LABELS = {"calls": "calls", "seconds": "talk time", "sms": "texts", "degree": "contacts"}
_DIRECTION_LABELS = {"in": "incoming ", "out": "outgoing ", "all": ""}
_PERIOD_LABELS = {"day": " by day", "night": " at night", "weekend": " at weekends"}
_TALK_TIME_FEATURE = "seconds_in_total"


def build_section(namespace: Namespace, view: GraphView) -> Section:
    """Build the report's age and gender section from `view` and the labels of `namespace`."""
    dataset = DemographicsDataset(namespace)
    population, labels = dataset.population, dataset.labels
    counts = {name: int((classes >= 0).sum()) for name, classes in labels.classes.items()}
    section = Section(
        "Age and gender",
        "How calling differs by age and gender, and how well each can be inferred for the subscribers who"
        " have not given it.",
        {f"Subscribers of known {name}": f"{count:,}" for name, count in counts.items()},
        CITATION,
    )
    for name in (name for name, count in counts.items() if count < MIN_LABELS):
        section.add_missing_input(
            f"The study of {name} needs at least {MIN_LABELS} subscribers whose {name} is known.",
            LOAD_LABELS_COMMAND,
        )
    is_client = population.is_client[: population.graph.node_count]
    features = population.features[: population.graph.node_count][is_client]
    report_ages.add_pyramid(section, labels.age_years, labels.gender)
    _add_gender_mixing(section, view, labels)
    _add_gender_means(section, features, labels.gender[is_client])
    report_ages.add_age_gaps(section, population.graph, labels.age_years)
    report_ages.add_age_matrices(section, population.graph, labels.age_years)
    _add_principal_components(section, features)
    _add_age_differences(section, features, classify_ages(labels.age_years[is_client]))
    for evaluation in dataset.evaluate_attributes():
        report_accuracy.add_accuracy(section, evaluation, namespace.settings.demographics_method)
        report_accuracy.add_sensitivity(
            section, population.graph, evaluation, labels.classes[evaluation.attribute]
        )
    return section


def _is_in_disclosable_group(groups: np.ndarray) -> np.ndarray:
    """Return which rows of `groups` are in a known group that is large enough to disclose."""
    return (groups >= 0) & compute_disclosure_mask(np.bincount(groups + 1))[groups + 1]


def _add_principal_components(section: Section, features: np.ndarray) -> None:
    if not is_disclosable(len(features)) or not np.ptp(features, axis=0).any():
        return
    shares, loadings = study.compute_principal_components(features)
    descriptions = [describe_feature(name) for name in FEATURE_NAMES]
    names = np.array([*descriptions, *(f"{text} (log scale)" for text in descriptions)])

    def format_top_features(weights: np.ndarray) -> str:
        return ", ".join(names[[i for i in np.argsort(-weights)[:2] if weights[i] > 0.05]])

    rows = [
        (n + 1, format_top_features(w), format_top_features(-w), f"{shares[n]:.1%}")
        for n, w in enumerate(loadings)
    ]
    section.add_technical_figure(
        "The main ways in which phone use differs (principal components)",
        f"The first holds {shares[0]:.0%} of the variation between subscribers, and these together"
        f" {shares.sum():.0%}.",
        render_table(
            ["Component", "Rises with", "Falls with", "Share of variation"], rows, text_column_count=3
        ),
        wide=True,
    )


def describe_feature(name: str) -> str:
    """Return the calling feature `name`, one of `FEATURE_NAMES`, in plain words.

    >>> describe_feature("seconds_out_night"), describe_feature("days_sms_in"), describe_feature("degree_all")
    ('outgoing talk time at night', 'days with incoming texts', 'contacts')
    """
    words = name.split("_")
    direction = next(_DIRECTION_LABELS[word] for word in words if word in _DIRECTION_LABELS)
    measure = next(_MEASURE_LABELS[word] for word in words if word in _MEASURE_LABELS)
    return (
        f"{'days with ' if words[0] == 'days' else ''}{direction}{measure}{_PERIOD_LABELS.get(words[-1], '')}"
    )


def _add_gender_means(section: Section, features: np.ndarray, gender: np.ndarray) -> None:
    calls, seconds = (
        {
            label: features[:, FEATURE_NAMES.index(f"{measure}_{direction}_total")].astype(np.float64)
            for direction, label in (("all", "All"), ("out", "Made"), ("in", "Received"))
        }
        for measure in ("calls", "seconds")
    )
    durations_s = {
        label: seconds[label] / np.where(count > 0, count, np.nan) for label, count in calls.items()
    }
    durations_s["Made minus received"] = durations_s["Made"] - durations_s["Received"]
    _add_gender_comparison(
        section, "How often women and men call", "Calls per person in the period", calls, gender
    )
    _add_gender_comparison(section, "How long women and men talk", "Seconds per call", durations_s, gender)


def _add_gender_comparison(
    section: Section, title: str, unit: str, variables: dict[str, np.ndarray], gender: np.ndarray
) -> None:
    variables = {
        name: values
        for name, values in variables.items()
        if all(is_disclosable(np.isfinite(values[gender == g]).sum()) for g in (0, 1))
    }
    if not variables:
        return
    samples = [np.column_stack(list(variables.values()))[gender == g] for g in (0, 1)]
    means = [np.nanmean(sample, axis=0) for sample in samples]
    confidence_bounds = [
        np.nanpercentile(study.bootstrap_means(sample), [2.5, 97.5], axis=0) for sample in samples
    ]
    is_disjoint = (confidence_bounds[0][0] > confidence_bounds[1][1]) | (
        confidence_bounds[1][0] > confidence_bounds[0][1]
    )
    section.add_figure(
        title,
        "Averages, with black lines for their 95% confidence intervals. The difference is clear in "
        f"{is_disjoint.sum()} of these {len(is_disjoint)} comparisons.",
        charts.render_bar_chart(
            list(variables),
            dict(zip(GENDERS, means, strict=True)),
            intervals={name: tuple(pair) for name, pair in zip(GENDERS, confidence_bounds, strict=True)},
            category_label="Calls",
            value_label=unit,
            horizontal=True,
        ),
    )


def _add_gender_mixing(section: Section, graph_view: GraphView, labels: DemographicLabels) -> None:
    nodes, gender = (
        graph_view.find_nodes(labels.pseudonyms),
        np.full(len(graph_view.pseudonyms), UNKNOWN_CLASS),
    )
    gender[nodes[nodes >= 0]] = labels.gender[nodes >= 0]
    caller, callee, calls = (
        gender[graph_view.edge_node],
        gender[graph_view.edge_contact],
        graph_view.edge_counts[:, CALLS_OUT],
    )
    callers = np.unique(graph_view.edge_node[(caller >= 0) & (callee >= 0) & (calls > 0)])
    if not is_disclosable(int(np.bincount(gender[callers], minlength=2).min())):
        return
    mixing, female_share = study.compute_call_mixing(caller, callee, calls), np.mean(gender[gender >= 0] == 0)
    section.add_figure(
        "Who calls whom",
        f"Women are {female_share:.0%} of those whose gender is known. They receive {mixing[0, 0]:.0%} of"
        f" women's calls "
        f"and {mixing[1, 0]:.0%} of men's.",
        charts.render_heatmap(
            mixing,
            GENDERS,
            GENDERS,
            x_label="Person called",
            y_label="Caller",
            value_label="Share of the callers' calls",
            percent=True,
        ),
    )


def _add_age_differences(section: Section, features: np.ndarray, group: np.ndarray) -> None:
    is_disclosable_row = _is_in_disclosable_group(group)
    if len(np.unique(group[is_disclosable_row])) < 2:
        return
    test, duration_index = (
        study.run_tukey_hsd(np.log10(features[is_disclosable_row] + 1), group[is_disclosable_row]),
        FEATURE_NAMES.index(_TALK_TIME_FEATURE),
    )
    rows = [
        (
            f"{AGE_GROUPS[b]} against {AGE_GROUPS[a]}",
            f"{10**gap:.2f}×",
            f"{10 ** (gap - margin):.2f} to {10 ** (gap + margin):.2f}",
            "yes" if abs(gap) > margin else "no",
        )
        for (a, b), gap, margin in zip(
            test.pairs, test.difference[:, duration_index], test.margin[:, duration_index], strict=True
        )
    ]
    section.add_technical_figure(
        "Incoming talk time by age group (Tukey's test)",
        "Ratios of typical talk time (geometric means), with a 5% chance of any false difference. "
        f"{test.is_significant.all(axis=0).sum()} of the {len(FEATURE_NAMES)} measures of phone use "
        "differ between every pair of groups.",
        render_table(["Ages (years)", "Ratio", "95% interval", "Clear difference"], rows),
    )
