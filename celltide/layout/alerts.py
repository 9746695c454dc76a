"""The past day's alerts, as JSON in the hash ``alerts``.

An area's latest alert is under its name, and its others are under their ``id``.
"""

import json
from datetime import datetime
from typing import TYPE_CHECKING, Any

import orjson

from celltide.layout.activity import (
    ALERTS_KEY,
    format_slot_time,
)
from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction

if TYPE_CHECKING:
    pass


def read_alerts(namespace: Keyspace) -> list[dict[str, Any]]:
    """Return the past day's alerts in `namespace`, latest first.

    `celltide.answers.Alert` describes their fields.
    """
    alerts = [
        _fill_alert_defaults(namespace, json.loads(alert))
        for alert in namespace.store.get_all(namespace.build_key(ALERTS_KEY)).values()
    ]
    return sorted(
        alerts, key=lambda alert: (-datetime.fromisoformat(alert["time"]).timestamp(), alert["area"])
    )


def replace_alerts(namespace: Keyspace, transaction: Transaction, alerts: list[dict[str, Any]]) -> None:
    """Replace the `alerts` of `namespace`, which are in order of time, in `transaction`."""
    fields: dict[str, bytes] = {}
    for alert in reversed(alerts):
        fields[alert["id"] if alert["area"] in fields else alert["area"]] = orjson.dumps(alert)
    transaction.delete_key(namespace.build_key(ALERTS_KEY))
    transaction.set_fields(namespace.build_key(ALERTS_KEY), fields)


def _fill_alert_defaults(namespace: Keyspace, alert: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored an alert for each area, in whole slots, with no cell."""
    defaults = {
        "id": f"{alert['kind']}-{alert['first_slot']}-{alert['area']}",
        "cell": None,
        "cells": [],
        "areas": [alert["area"]],
        "began": alert["since"],
        "ended": None if alert["active"] else format_slot_time(namespace, alert["last_slot"] + 1),
        "state": "active" if alert["active"] else "ended",
        "early": False,
    }
    return defaults | alert
