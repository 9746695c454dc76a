"""Updating a hash of ``SLOT:CHUNK`` fields when most of the new values are already stored."""

from collections.abc import Mapping
from itertools import batched

from celltide.layout.chunked_rows import RELEASE_SUFFIX
from celltide.store import Store, Transaction

FIELDS_PER_READ = 1024
# A larger update replaces the hash, which a store does in bounded steps.
MAX_UPDATE_BYTES = 8 << 20


def merge_slot_fields(
    store: Store, transaction: Transaction, key: str, fields: Mapping[str, bytes], retained_slots: range
) -> bool:
    """Make `transaction` write the `fields` that the hash `key` of `store` lacks or has another value for.

    It deletes the slots outside `retained_slots`, and the released values that `fields` no longer has.
    Return whether a retained value is overwritten.
    """
    changed_fields, is_revised = {}, False
    for names in batched(fields, FIELDS_PER_READ, strict=False):
        for name, stored in zip(names, store.get_many(key, names), strict=True):
            if stored != fields[name]:
                changed_fields[name], is_revised = fields[name], is_revised or stored is not None
    expired_names = {
        name
        for name in map(bytes.decode, store.list_fields(key))
        if int(name.split(":")[0]) not in retained_slots
        or (name not in fields and name.removesuffix(RELEASE_SUFFIX) in fields)
    }
    if sum(map(len, changed_fields.values())) <= MAX_UPDATE_BYTES:
        transaction.set_fields(key, changed_fields)
        transaction.delete_fields(key, expired_names)
    else:
        stored_fields = {
            name.decode(): value
            for page in store.scan(key)
            for name, value in page.items()
            if name.decode() not in expired_names
        }
        transaction.replace_key(key, stored_fields | changed_fields)
    return is_revised
