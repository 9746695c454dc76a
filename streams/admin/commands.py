"""The steps of `ingest`, `load` and `refresh`, which the command line and the DataFrame functions share."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from celltide.errors import CelltideError
from celltide.layout.history_location import configure_history
from celltide.layout.migration import migrate_namespace
from celltide.layout.model_summaries import read_model_summaries
from celltide.layout.refresh_requests import is_service_running
from celltide.namespace import Namespace
from celltide.progress import show_progress
from celltide.settings import Settings
from streams.admin.model_settings import persist_settings_on_success

type ModelSummaries = dict[str, dict[str, Any]]


@contextmanager
def open_writer(settings: Settings, create: bool = False) -> Iterator[Namespace]:
    """Yield the namespace of `settings`, and persist its model settings if the block succeeds.

    With `create`, a missing namespace is created, and is discarded if the block fails before it has data.
    """
    namespace = Namespace.open(settings, create)
    with closing(namespace.store), persist_settings_on_success(namespace):
        try:
            yield namespace
        except CelltideError:
            if create:
                namespace.discard_if_unused()
            raise


def ingest_sources(namespace: Namespace, sources: list[Path], confirm_jump: bool) -> dict[str, Any]:
    """Count the files or frames `sources` in `namespace`, through its workers if any run. Return the counts.

    `confirm_jump` accepts records so far ahead that most stored ones expire.
    """
    from streams.runtime.erasure import resume_erasure
    from streams.runtime.ingest import pipeline, worker_detection

    resume_erasure(namespace)
    with show_progress("Ingesting"):
        sink = worker_detection.open_repartition_sink(namespace)
        return pipeline.ingest_files(namespace, sources, sink, confirm_jump)


def load_sources(
    namespace: Namespace, table: str, sources: list[Path], geography: str | None
) -> tuple[int, list[str]]:
    """Replace `table` of `namespace`, or else its `geography`, with `sources`. Return row count and warnings.

    A new customers table refreshes the models, since an opt-out cannot wait.
    """
    from streams.admin import load

    with show_progress(f"Loading {geography or table}"):
        if geography is not None:
            return load.load_geography_file(namespace, geography, sources)
        result = load.load_table(namespace, table, sources)
    if table == "customers" and read_model_summaries(namespace):
        run_models(namespace)
    return result


def refresh_namespace(namespace: Namespace, cold: bool) -> ModelSummaries:
    """Complete any pending migration, erasure and history maintenance in `namespace`, then `run_models`."""
    from streams.runtime.erasure import resume_erasure
    from streams.runtime.history_maintenance import run_history_maintenance

    migrate_namespace(namespace)
    configure_history(namespace)
    resume_erasure(namespace)
    run_history_maintenance(namespace)
    return run_models(namespace, cold)


def run_models(namespace: Namespace, cold: bool = False, may_defer: bool = False) -> ModelSummaries:
    """Refresh the models of `namespace`, without a warm start if `cold`, and return their summaries.

    With `may_defer`, the shard jobs may leave small changes to a later refresh.
    """
    from streams.runtime.scheduler import service

    with show_progress("Refreshing the models"):
        return service.refresh_models(namespace, cold, may_defer)


def has_idle_models(namespace: Namespace) -> bool:
    """Return whether `namespace` has model results, and no running service that would update them."""
    if not read_model_summaries(namespace):
        return False
    return not is_service_running(namespace)
