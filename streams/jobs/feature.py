"""What a feature declares: its jobs, exports, report section and `evaluate` commands.

Code is named by import path (`module:attribute`) and imported on first use, so that the command line can
list every feature without loading NumPy, Polars or a model.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from celltide.namespace import Namespace
    from celltide.store import Transaction
    from streams.jobs.shard_context import MergeContext, ShardContext

# A root view has its own scheduler thread, so no graph job delays a forecast.
# Its path is also its field in the store.
ACTIVITY_VIEW = "streams.views.activity:ActivityView"
WINDOW_VIEW = "streams.views.window:WindowView"
GRAPH_VIEW = "streams.views.graph:GraphView"
# A derived view shares its root view's reader and ids, and is built only if a consumer declares it.
EDGE_DETAIL_VIEW = "streams.views.edge_details:EdgeDetailView"


@dataclass(frozen=True)
class ViewConsumer:
    """The job class or report function at `path`, which is passed an instance of the root view `view`.

    It may call `get_view` for each of `derived_views`. It runs after the jobs named in `after`, whose results
    it reads and which must have the same `view`.
    """

    path: str
    view: str
    derived_views: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


@dataclass(frozen=True)
class ShardJobSpec:
    """The `ShardJob` class at `path`.

    It runs after the jobs of either kind named in `after`, and again whenever one of them publishes. In the
    live service, the jobs with `is_urgent` have a thread of their own, so that no long refit delays them.
    A job with `scans_history` runs on each shard before the others of its stage, which reuse its scan.
    """

    path: str
    after: tuple[str, ...] = ()
    is_urgent: bool = False
    scans_history: bool = False


@dataclass(frozen=True)
class Export:
    """The function at `path` takes a namespace and `ExportOptions`, and returns or yields data frames.

    `job_name` is the job that publishes the table, or None if the export computes it. `options` names the
    fields of `ExportOptions` that the function applies, and the others are rejected.
    """

    path: str
    job_name: str | None = None
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class Feature:
    """The declaration `FEATURE` of a package in `streams.jobs`.

    `report_section` takes a namespace and the view, and returns a `Section`. `evaluations` maps the NAME of
    `celltide evaluate NAME` to the path of a Typer command.
    """

    jobs: dict[str, ViewConsumer] = field(default_factory=dict)
    shard_jobs: dict[str, ShardJobSpec] = field(default_factory=dict)
    exports: dict[str, Export] = field(default_factory=dict)
    report_section: ViewConsumer | None = None
    evaluations: dict[str, str] = field(default_factory=dict)


class Job(Protocol):
    """A model's incremental computation. It lives as long as its view.

    Unless `cold`, it starts from what it stored under its own keys. A job that defers costly work in the
    live service also has `force_refresh(may_defer)`, after which its next `refresh` defers nothing, or with
    `may_defer` only small changes. One that writes a row for each subscriber
    sets `commits_in_chunks = True`, for `celltide.store.chunking.commit_in_chunks`.
    """

    interval_s: float  # the minimum time between refreshes in the live service

    def __init__(self, namespace: Namespace, view: Any, cold: bool) -> None: ...

    def refresh(self, transaction: Transaction, /) -> dict[str, Any] | None:
        """Add the changed results to `transaction`. Return a summary, or None if nothing changed.

        The first call must leave no stale result of an earlier run.
        """


class ShardJob:
    """A computation on one shard of `namespace` at a time, on the worker that owns the shard.

    Each step may run in another process, on a new instance, so all state is in the store. A *generation* is
    one `fit` and everything computed under it. The hashes named in `staged_keys` are built aside for a new
    generation, and replace the published ones in the commit of its first merge. An erasure deletes the saved
    state and starts a new generation; rows that name subscribers must also be purged in
    `streams.runtime.erasure`.
    """

    interval_s = 60.0  # the minimum time between runs in the live service
    staged_keys: tuple[str, ...] = ()

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace

    def get_model_version(self) -> Any:
        """Return a JSON value, such as reference tables' versions, whose change starts a new generation."""
        return None

    def get_input_version(self) -> Any:
        """Return a JSON value whose change runs every shard again, as a change of its rows does."""
        return None

    def fit(self, transaction: Transaction, cold: bool) -> Any:
        """On the leader, return a new generation's JSON parameters, without a warm start if `cold`.

        `transaction` is committed when the generation starts.
        """
        return None

    def refresh_shard(self, shard: ShardContext, transaction: Transaction) -> dict[str, Any] | None:
        """Update `shard`. Return a JSON summary for `merge`, or None if nothing changed.

        `transaction` is committed in chunks, and a crash repeats the run, so its writes must be idempotent.
        """
        raise NotImplementedError

    def merge(self, shards: MergeContext, transaction: Transaction) -> dict[str, Any] | None:
        """On the leader, combine `shards` in the atomic `transaction`. Return a summary, or None.

        It runs once every shard has reached the generation, and again after any has changed.
        """
        return None


def build_view(namespace: Namespace, consumers: Iterable[ViewConsumer], **options: Any) -> Any:
    """Build the root view of `namespace` that `consumers` share, with the derived views that they declare.

    `options`, such as `follower` and `shard_ids`, are passed to the root view.
    """
    consumers = list(consumers)
    derived_paths = sorted({path for consumer in consumers for path in consumer.derived_views})
    return resolve_name(consumers[0].view)(namespace, *map(resolve_name, derived_paths), **options)
