"""The registry of features. To add one, create a package here that declares `FEATURE`, and list it."""

from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module

from streams.jobs.feature import Feature, ShardJobSpec, ViewConsumer

# In the order of the report's sections.
FEATURE_NAMES = (
    "counts",
    "activity",
    "demographics",
    "closeness",
    "routines",
    "mobility",
    "indicators",
    "quality",
)


def sort_by_dependencies[T: (ViewConsumer, ShardJobSpec)](jobs: Mapping[str, T]) -> dict[str, T]:
    """Return `jobs` in their own order, except that each follows those of them that are in its `after`."""

    def iter_with_dependencies(names: Iterable[str]) -> Iterator[str]:
        for name in filter(jobs.__contains__, names):
            yield from iter_with_dependencies(jobs[name].after)
            yield name

    return {name: jobs[name] for name in iter_with_dependencies(jobs)}


def group_by_view(consumers: Mapping[str, ViewConsumer]) -> dict[str, dict[str, ViewConsumer]]:
    """Group `consumers` by root view, in their own order except that each follows those in its `after`.

    >>> consumers = {"b": ViewConsumer("b:Job", "graph", after=("a",)), "a": ViewConsumer("a:Job", "graph")}
    >>> list(group_by_view(consumers)["graph"])
    ['a', 'b']
    """
    groups: dict[str, dict[str, ViewConsumer]] = {}
    for name, consumer in sort_by_dependencies(consumers).items():
        groups.setdefault(consumer.view, {})[name] = consumer
    return groups


def group_into_stages(jobs: Mapping[str, ShardJobSpec]) -> list[list[str]]:
    """Group the names of `jobs` into stages, which depend only on earlier stages. Urgent jobs are apart.

    >>> group_into_stages({"a": ShardJobSpec("a"), "b": ShardJobSpec("b", ("a",)), "c": ShardJobSpec("c")})
    [['a', 'c'], ['b']]
    """
    depths: dict[str, int] = {}
    stages: dict[tuple[int, bool], list[str]] = {}
    for name, job in sort_by_dependencies(jobs).items():
        depths[name] = max((depths[other] + 1 for other in job.after if other in jobs), default=0)
        stages.setdefault((depths[name], not job.is_urgent), []).append(name)
    return [sorted(stages[key], key=lambda name: not jobs[name].scans_history) for key in sorted(stages)]


FEATURES: dict[str, Feature] = {name: import_module(f"streams.jobs.{name}").FEATURE for name in FEATURE_NAMES}
JOBS = group_by_view({name: job for feature in FEATURES.values() for name, job in feature.jobs.items()})
SHARD_JOBS = sort_by_dependencies(
    {name: job for feature in FEATURES.values() for name, job in feature.shard_jobs.items()}
)
JOB_NAMES = [*(name for jobs in JOBS.values() for name in jobs), *SHARD_JOBS]
REPORT_SECTIONS = group_by_view(
    {name: feature.report_section for name, feature in FEATURES.items() if feature.report_section}
)
EXPORTS = {name: export for feature in FEATURES.values() for name, export in feature.exports.items()}
EVALUATIONS = {name: path for feature in FEATURES.values() for name, path in feature.evaluations.items()}
