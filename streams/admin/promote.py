"""Switching readers from one namespace to another."""

import time
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np

from celltide.errors import InvalidArgumentError, InvalidStateError
from celltide.layout import activity, heartbeats, opt_outs
from celltide.layout.catalogue import (
    list_namespaces,
    read_promoted_field,
    read_promoted_name,
    write_promoted_name,
)
from celltide.layout.reference_tables import require_version
from celltide.local_calendar import LocalCalendar
from celltide.namespace import Namespace
from celltide.privacy.audit import write_audit_entry
from celltide.records import SLOT_S
from celltide.settings import Settings
from celltide.store import Transaction, open_store
from streams.engine.histogram import SlotHistogram
from streams.runtime import topic_binding
from streams.storage import reference_tables
from streams.storage.stream_time_tracker import read_histogram, read_window

CATCH_UP_TIMEOUT_S = 10
# Other settings may reject or move a few records, and so empty a slot that held nothing else.
MAX_MISSING_FRACTION = 0.001


def open_all_namespaces(settings: Settings) -> dict[str, Namespace]:
    """Return every namespace in the store of `settings`, by name, without reading the secret key."""
    store = open_store(settings.store)
    default_settings = Settings.model_construct(store=settings.store, audit_log=settings.audit_log)
    return {name: Namespace(store, name, default_settings) for name in list_namespaces(store)}


def promote_namespace(settings: Settings, name: str, force: bool) -> str:
    """Make `name` the default namespace in the store of `settings`, and return a message for the user.

    Unless `force` is set, it must have caught up with the current one. Without a customers table, it keeps
    the opt-outs of the current one.
    """
    namespaces = open_all_namespaces(settings)
    if name not in namespaces:
        raise InvalidArgumentError(
            f"There is no namespace {name!r}. The store has: {', '.join(namespaces) or 'none'}."
        )
    store = namespaces[name].require_complete().store
    stored_name, current_name = read_promoted_field(store), read_promoted_name(store)
    if not force and current_name != name and current_name in namespaces:
        current, candidate = namespaces[current_name], namespaces[name]
        for describe_shortfall in (
            _describe_lag,
            _describe_missing_history,
            _describe_missing_tables,
            _describe_missing_opt_outs,
            _describe_missing_models,
        ):
            if shortfall := describe_shortfall(current, candidate):
                raise InvalidStateError(
                    f"{name!r} {shortfall}, unlike {current_name!r}. Add --force to promote it anyway."
                )
    transaction = Transaction()
    write_promoted_name(transaction, name, stored_name)
    if "customers" not in reference_tables.read_table_versions(namespaces[name]):
        require_version(namespaces[name], transaction, "customers", None)
        opt_outs.replace_opt_outs(namespaces[name], transaction, opt_outs.read_opt_outs(namespaces[name]))
    store.commit(transaction)
    write_audit_entry(namespaces[name], "promote", f"in place of {current_name}")
    message = f"Readers now get {name}, in place of {current_name}."
    if (
        current_name in namespaces
        and heartbeats.read_live_workers(namespaces[current_name])
        and not heartbeats.read_live_workers(namespaces[name])
    ):
        return f"{message} No worker keeps it up to date yet: start some with --namespace {name}."
    return message


def _describe_lag(current: Namespace, candidate: Namespace) -> str | None:
    """Both may be advancing, so `candidate` must soon reach the offsets that `current` has now."""
    target_offsets = {
        topic: topic_binding.read_committed_offsets(current, topic)
        for topic in topic_binding.list_input_topics(current)
    }
    deadline = time.monotonic() + (CATCH_UP_TIMEOUT_S if heartbeats.read_live_workers(candidate) else 0)
    for topic in target_offsets.keys() & topic_binding.list_input_topics(candidate):
        while True:
            offsets = topic_binding.read_committed_offsets(candidate, topic)
            if not (
                lag := sum(
                    max(target_offset - offsets.get(partition, 0), 0)
                    for partition, target_offset in target_offsets[topic].items()
                )
            ):
                break
            if time.monotonic() > deadline:
                return f"lags by {lag:,} messages of {topic}"
            time.sleep(0.1)
    return None


def _describe_missing_history(current: Namespace, candidate: Namespace) -> str | None:
    slots, counts = _read_window_histogram(current)
    is_missing = ~np.isin(slots, _read_window_histogram(candidate)[0])
    if heartbeats.read_live_workers(
        current
    ):  # the newest slot may have begun since the offsets were compared
        is_missing[-1:] = False
    if counts[is_missing].sum() <= MAX_MISSING_FRACTION * counts.sum():
        return None
    zone = ZoneInfo(current.settings.timezone or "UTC")
    start_time, end_time = (
        datetime.fromtimestamp(int(slot) * SLOT_S, zone) for slot in slots[is_missing][[0, -1]]
    )
    return (
        f"covers less history: it has nothing in {is_missing.sum():,} slots"
        f" from {start_time:%F %R} to {end_time:%F %R}"
    )


def _describe_missing_tables(current: Namespace, candidate: Namespace) -> str | None:
    """Without `customers` other subscribers count as clients, and without `grid` areas change names."""
    if missing_tables := sorted(
        reference_tables.read_table_versions(current).keys() - reference_tables.read_table_versions(candidate)
    ):
        return f"has no {', '.join(missing_tables)} (run `celltide load` on it, then `celltide refresh`)"
    return None


def _describe_missing_opt_outs(current: Namespace, candidate: Namespace) -> str | None:
    """Pseudonyms can be compared only under the same secret key and `country`."""
    if (current.meta["key"], current.settings.country) != (candidate.meta["key"], candidate.settings.country):
        return None
    missing_count = len(np.setdiff1d(opt_outs.read_opt_outs(current), opt_outs.read_opt_outs(candidate)))
    if missing_count:
        return f"lacks opt-outs: {missing_count:,} (run `celltide load customers` on it with the latest file)"
    return None


def _describe_missing_models(current: Namespace, candidate: Namespace) -> str | None:
    if activity.count_forecasts(current) and not activity.count_forecasts(candidate):
        return "has no forecasts yet (run `celltide refresh` on it)"
    return None


def _read_window_histogram(namespace: Namespace) -> SlotHistogram:
    slots, counts = read_histogram(namespace)
    window, calendar = read_window(namespace), LocalCalendar(namespace.settings.timezone)
    is_in_window = (slots * SLOT_S >= calendar.get_day_start(window.first_day)) & (
        slots * SLOT_S <= window.stream_time
    )
    return slots[is_in_window], counts[is_in_window]
