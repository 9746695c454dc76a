"""Why a part of a subscriber's answer is absent."""

import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from celltide.answers import AbsenceReason
from celltide.layout import opt_outs, reference_tables, routines
from celltide.namespace import Namespace
from celltide.reader import ReadSnapshot

if TYPE_CHECKING:
    import polars as pl

LABEL_COLUMNS = {"age": ("age", "birth_date"), "gender": ("gender",)}
ABSENCE_DESCRIPTIONS: dict[AbsenceReason, str] = {
    "opted_out": "the customer opted out",
    "not_client": "not a client",
    "not_client_or_pending": "not a client, or first seen after the models' last run",
    "pending": "not computed yet",
    "no_labels": "no label for it is loaded",
    "no_labelled_subscriber": "the model has no result: it needs labelled subscribers in the window",
    "too_few_records": "too few records with cells",
    "no_workplace": "no regular location other than the home",
    "no_contacts": "no eligible contact in the window",
}


def explain_profile(
    snapshot: ReadSnapshot, pseudonym: int, prediction: dict[str, Any] | None, routine: dict[str, Any] | None
) -> dict[str, AbsenceReason]:
    """Return a reason for each of age, gender, home and work that `prediction` and `routine` lack.

    They are the results published for `pseudonym` in `snapshot`.
    """
    values = {
        "age": (prediction or {}).get("age_group"),
        "gender": (prediction or {}).get("gender"),
        "home": (routine or {}).get("home"),
        "work": (routine or {}).get("work"),
    }
    if not (absent_names := [name for name, value in values.items() if value is None]):
        return {}
    exclusion = _find_exclusion(snapshot, pseudonym, has_result=bool(prediction or routine))

    def find_reason(name: str) -> AbsenceReason:
        if name in ("home", "work"):
            return "pending" if routine is None else "no_workplace" if routine["home"] else "too_few_records"
        labels = _read_table(snapshot.namespace, "labels")
        if labels is None or all(
            labels[column].null_count() == len(labels) for column in LABEL_COLUMNS[name] if column in labels
        ):
            return "no_labels"
        return "no_labelled_subscriber" if _is_current(snapshot, "demographics") else "pending"

    return {name: exclusion or find_reason(name) for name in absent_names}


def explain_friends(snapshot: ReadSnapshot, pseudonym: int) -> AbsenceReason:
    """Return why `pseudonym` has no suggestion in `snapshot`."""
    has_routine = routines.read_routine(snapshot.namespace, pseudonym) is not None
    exclusion = _find_exclusion(snapshot, pseudonym, has_routine)
    return exclusion or ("no_contacts" if _is_current(snapshot, "closeness") else "pending")


def _find_exclusion(snapshot: ReadSnapshot, pseudonym: int, has_result: bool) -> AbsenceReason | None:
    if opt_outs.find_opted_out(snapshot.namespace, [pseudonym]):
        return "opted_out"
    if has_result:
        return None
    if (customers := _read_table(snapshot.namespace, "customers")) is not None:
        members = customers["subscriber"]  # sorted when it was loaded
        index = members.search_sorted(pseudonym)
        return None if index < len(members) and members[index] == pseudonym else "not_client"
    if b"routines" not in snapshot.models:
        return None
    # The routines job publishes a row for every client, even one with no located record.
    return "not_client" if _is_current(snapshot, "routines") else "not_client_or_pending"


def _is_current(snapshot: ReadSnapshot, job_name: str) -> bool:
    summary = json.loads(snapshot.models.get(job_name.encode(), b"{}"))
    return summary.get("stream_time") == snapshot.format_time(snapshot.stream_time_s)


def _read_table(namespace: Namespace, name: str) -> pl.DataFrame | None:
    version = reference_tables.read_versions(namespace).get(name)
    return None if version is None else _read_table_version(namespace, name, version)


@lru_cache(maxsize=2)
def _read_table_version(namespace: Namespace, name: str, version: str) -> pl.DataFrame:
    import polars as pl

    return pl.read_ipc(reference_tables.read_table(namespace, name) or b"")
