"""Who is a client, and who has opted out."""

import numpy as np

from celltide.layout import opt_outs
from celltide.namespace import Namespace
from streams.engine.aggregates import EVENTS, OWN_EVENTS
from streams.engine.key_encoder import KeyEncoder
from streams.storage import reference_tables

# The last table read, by its digest, since each shard's job asks for it.
_cache: dict[str, Customers] = {}


class Customers:
    """The pseudonyms of the customers table's `members`, or None without it, and of those `opted_out`."""

    def __init__(self, members: KeyEncoder | None, opted_out: KeyEncoder) -> None:
        self._members, self._opted_out = members, opted_out

    def is_client(self, pseudonyms: np.ndarray, counters: np.ndarray) -> np.ndarray:
        """Return whether each of `pseudonyms` has an event in its row of `counters`, and is a member.

        `counters` is that of `ShardAggregates`. Without a table, a client has a record of their own.
        """
        if self._members is None:
            return counters[:, OWN_EVENTS] > 0
        return (counters[:, EVENTS] > 0) & (self._members.find_ids(pseudonyms) >= 0)

    def is_opted_out(self, pseudonyms: np.ndarray) -> np.ndarray:
        """Return whether each of `pseudonyms` has opted out."""
        return self._opted_out.find_ids(pseudonyms) >= 0

    def is_publishable(self, pseudonyms: np.ndarray, counters: np.ndarray) -> np.ndarray:
        """Return whether each of `pseudonyms` is a client, by its `counters`, who has not opted out."""
        return self.is_client(pseudonyms, counters) & ~self.is_opted_out(pseudonyms)


def read_customers(namespace: Namespace) -> Customers:
    """Return the customers of `namespace`."""
    version = reference_tables.read_table_versions(namespace).get("customers", "")
    if customers := _cache.get(version):
        return customers
    if not version or (table := reference_tables.read_table(namespace, "customers")) is None:
        (inherited := KeyEncoder()).encode_keys(opt_outs.read_opt_outs(namespace))
        return Customers(None, inherited)
    members, opted_out = KeyEncoder(), KeyEncoder()
    members.encode_keys(table["subscriber"].to_numpy())
    opted_out.encode_keys(table.filter("opted_out")["subscriber"].to_numpy())
    _cache.clear()
    _cache[version] = customers = Customers(members, opted_out)
    return customers
