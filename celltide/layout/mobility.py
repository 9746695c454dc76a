"""The stored mobility tables. They are suppressed, name no subscriber, and never expire.

A *bundle* is a group of tables that are computed together for one period. Its id is ``PERIOD:GROUP:START``,
with the period's start in epoch seconds. The hash ``mobility`` holds a JSON `BundleInfo` by id. The hash
``mobility:ID`` holds an Arrow file under each ``TABLE:GEOGRAPHY``. Where the aggregate scope's release
of a table differs from it, that has a file and a total of its own, under ``TABLE:GEOGRAPHY:release``.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction

KEY = "mobility"
RELEASE_SUFFIX = ":release"


@dataclass(frozen=True)
class BundleInfo:
    """Digests of the records, reference tables and survey behind a bundle, and its tables' `totals`.

    `rules_version` is that of the small-count rules under which it was stored.
    """

    data_version: str
    reference_version: str
    survey_version: str | None
    totals: dict[str, int | None]
    rules_version: int = 0


def build_bundle_id(period_kind: str, group: str, start_s: int) -> str:
    return f"{period_kind}:{group}:{start_s}"


def build_table_field(table: str, geography: str) -> str:
    return f"{table}:{geography}"


def count_bundles(keyspace: Keyspace) -> int:
    """Return the number of bundles stored in `keyspace`."""
    return keyspace.store.count_fields(keyspace.build_key(KEY))


def list_period_starts(keyspace: Keyspace, period_kind: str, group: str) -> list[int]:
    """Return the sorted starts of the bundles of `period_kind` and `group` in `keyspace`."""
    bundle_ids = (field.decode().split(":") for field in keyspace.store.list_fields(keyspace.build_key(KEY)))
    return sorted(int(start_s) for *prefix, start_s in bundle_ids if prefix == [period_kind, group])


def read_bundle_infos(keyspace: Keyspace, bundle_ids: Sequence[str]) -> dict[str, BundleInfo]:
    """Return the description of those of `bundle_ids` that are stored in `keyspace`."""
    fields = keyspace.store.read([(keyspace.build_key(KEY), bundle_ids)])[0] if bundle_ids else {}
    return {bundle_id.decode(): BundleInfo(**json.loads(info)) for bundle_id, info in fields.items()}


def read_table(keyspace: Keyspace, bundle_id: str, field: str) -> tuple[BundleInfo, bytes] | None:
    """Return the description of `bundle_id` in `keyspace` and its table `field`, from one atomic read."""
    infos, tables = keyspace.store.read(
        [(keyspace.build_key(KEY), [bundle_id]), (keyspace.build_key(f"{KEY}:{bundle_id}"), [field])]
    )
    return (BundleInfo(**json.loads(infos[bundle_id.encode()])), tables[field.encode()]) if tables else None


def read_release(keyspace: Keyspace, bundle_id: str, field: str) -> tuple[bytes, int | None] | None:
    """Return the Arrow file and total of the release of the table `field` of `bundle_id` in `keyspace`."""
    fields = [field + RELEASE_SUFFIX, field]
    infos, tables = keyspace.store.read(
        [(keyspace.build_key(KEY), [bundle_id]), (keyspace.build_key(f"{KEY}:{bundle_id}"), fields)]
    )
    if not tables:
        return None
    name = next(name for name in fields if name.encode() in tables)
    return tables[name.encode()], json.loads(infos[bundle_id.encode()])["totals"][name]


def read_bundle(keyspace: Keyspace, bundle_id: str) -> tuple[BundleInfo, dict[str, bytes]] | None:
    """Return the description of `bundle_id` in `keyspace` and its files by field, from one atomic read."""
    infos, tables = keyspace.store.read(
        [(keyspace.build_key(KEY), [bundle_id]), (keyspace.build_key(f"{KEY}:{bundle_id}"), None)]
    )
    files = {field.decode(): file for field, file in tables.items()}
    return (BundleInfo(**json.loads(infos[bundle_id.encode()])), files) if files else None


def write_bundle(
    keyspace: Keyspace,
    transaction: Transaction,
    bundle_id: str,
    info: BundleInfo,
    tables: Mapping[str, bytes],
) -> None:
    """Make `transaction` replace `bundle_id` in `keyspace` with `info` and the Arrow files `tables`."""
    transaction.delete_key(keyspace.build_key(f"{KEY}:{bundle_id}"))
    transaction.set_fields(keyspace.build_key(f"{KEY}:{bundle_id}"), tables)
    transaction.set_fields(keyspace.build_key(KEY), {bundle_id: json.dumps(asdict(info))})
