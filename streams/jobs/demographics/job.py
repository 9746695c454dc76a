"""The model service's job for age and gender."""

import json
import time
from datetime import date
from typing import Any

from celltide.layout import demographics as layout
from celltide.layout.model_state import Generation, ModelState
from celltide.namespace import Namespace
from celltide.store import Transaction
from celltide.store.serialization import deserialize_arrays, serialize_arrays
from streams.jobs.demographics.labels import LOAD_LABELS_COMMAND, get_stream_date, read_labels
from streams.storage import reference_tables
from streams.storage.snapshot import read_manifests
from streams.views.window import WindowView

STATE_FORMAT = 1  # saved arrays of another format are recomputed
# A live run is followed by a pause of this multiple of its CPU time, so the job takes at most 5% of a core.
MIN_INTERVAL_S, COOLDOWN_FACTOR = 30.0, 20


class DemographicsJob:
    """Reads the graph when an input has changed, and holds nothing in memory between runs.

    Its saved `Generation` has the model's version as `id`, and `parameters` that say whether the last run
    recomputed every row.
    """

    interval_s = MIN_INTERVAL_S
    commits_in_chunks = True

    def __init__(self, namespace: Namespace, view: WindowView, cold: bool) -> None:
        self._namespace, self._view, self._state = namespace, view, ModelState(namespace, "demographics")
        self._is_cold, self._must_complete = cold, cold

    def force_refresh(self, may_defer: bool = False) -> None:
        """Unless `may_defer`, make the next `refresh` leave every row as a cold refresh would."""
        self._must_complete = not may_defer

    def refresh(self, transaction: Transaction) -> dict[str, Any] | None:
        """Add changed predictions to `transaction`. Return a summary, or None if no input changed."""
        previous = None if self._is_cold else self._state.read_generation()
        must_complete, self._is_cold, self._must_complete = self._must_complete, False, False
        day, started_cpu_s = get_stream_date(self._namespace, self._view.window), time.thread_time()
        model_version, input_version = self._read_versions(day)
        if previous and previous.id != model_version:
            previous = None
        is_current = previous and (previous.parameters["is_complete"] or not must_complete)
        if previous and previous.input_version == input_version and is_current:
            self.interval_s = MIN_INTERVAL_S
            return None

        saved = self._state.read_shard_state(0) if previous and not must_complete else None
        summary, state, is_complete = self._write_predictions(transaction, day, saved)
        self._state.write_shard_state(transaction, 0, state)
        generation = Generation(model_version, input_version, {"is_complete": is_complete})
        self._state.write_generation(transaction, generation)
        self.interval_s = max(MIN_INTERVAL_S, COOLDOWN_FACTOR * (time.thread_time() - started_cpu_s))
        return summary

    def _read_versions(self, day: date) -> tuple[str, str]:
        """Return the version whose change refits the weights, and that of the other inputs as of `day`."""
        settings, tables = self._namespace.settings, reference_tables.read_table_versions(self._namespace)
        model_settings = settings.demographics_method, settings.max_degree, settings.weighted_ties
        commit_ids = [manifest.commit_id for manifest in read_manifests(self._namespace)]
        return (
            json.dumps([STATE_FORMAT, tables.get("labels"), model_settings]),
            json.dumps([tables.get("customers"), day.isoformat(), commit_ids]),
        )

    def _write_predictions(
        self, transaction: Transaction, day: date, saved: bytes | None
    ) -> tuple[dict[str, Any], bytes, bool]:
        """Return the summary, the state that succeeds `saved`, and whether every row was recomputed."""
        namespace, labels = self._namespace, read_labels(self._namespace, day)
        if not len(labels.pseudonyms):
            layout.delete_all_predictions(namespace, transaction)
            note = f"No labels, so no age or gender is guessed: {LOAD_LABELS_COMMAND}"
            return {"subscribers": 0, "note": note}, b"", True
        # A store with no labels need not load the models.
        from streams.jobs.demographics.predictions import compute_update

        update = compute_update(namespace, labels, deserialize_arrays(saved) if saved else None)
        if update.is_complete:
            layout.replace_predictions(namespace, transaction, update.pseudonyms, update.rows)
        else:
            layout.write_predictions(namespace, transaction, update.pseudonyms, update.rows)
            layout.delete_predictions(namespace, transaction, update.removed)
        summary = {
            "subscribers": update.row_count,
            "written": len(update.rows),
            "labels": update.label_counts,
        }
        if attributes := " or ".join(name for name, count in update.label_counts.items() if not count):
            summary["note"] = f"No subscriber seen has a label for {attributes}, so it is not guessed."
        return summary, serialize_arrays(update.state), update.is_complete
