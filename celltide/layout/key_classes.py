"""How a namespace's hashes take part in a backup and in a rebuild, as patterns of their names.

A hash that no pattern matches is backed up by a scan, and left out of a rebuild, whose models recompute it.
Add a hash to `COMMIT_STATE` if a worker's commit writes it, and to `SCANNED_INPUT` if nothing can derive it.

``checkpoint_hold`` exists while a backup runs. Owners then postpone optional checkpoints and compactions.
"""

import re

from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction

# Small hashes whose values must all be of one commit.
COMMIT_STATE = re.compile(
    r"meta|ledger|clock|pulse|arrivals|totals|totals_tidied|reference_versions|unfinished_ingests"
    r"|unterminated_files|topics|topic_formats|retired_topics|offsets|first_offsets|fronts|latest_times"
    r"|epochs:.*"
)
# Append-only hashes whose field names must be of that commit too.
SEGMENTS = re.compile(r"totals:.*|dead:.*")
# The transaction log of the repartition topic. A backup holds the legs that it commits instead.
TRANSACTION_LOG = re.compile(r"sender:.*|sent:.*")
# Hashes for which a later state is valid too, or that `reference_versions` validates.
SCANNED_INPUT = re.compile(
    r"references|opt_outs|cell_names|audit|ingested_rejections|mobility|mobility:.*|population_release"
)
# What belongs to running processes or one history location, and what a restore derives from the shards.
TRANSIENT = re.compile(
    r"turn|service|leader|workers|feed|followers|model_shards|checkpoint_hold|features|owner:.*|history:.*"
    r"|model_state:.*|.*:staging:.*"
)
# Read through `celltide.layout.shards` and `celltide.layout.history`.
SHARD_STATE = re.compile(r"shard:\d+(:state|:objects|:log)?")
REDO_LOG = re.compile(r"shard:\d+:redo")

HOLD_KEY, HOLD_TTL_S = "checkpoint_hold", 120


def list_hash_names(keyspace: Keyspace, *patterns: re.Pattern[str]) -> list[str]:
    """Return the sorted names of the hashes in `keyspace` that match one of `patterns`, or all for none."""
    prefix = keyspace.build_key("")
    names = [key.removeprefix(prefix) for key in keyspace.store.list_keys(prefix)]
    return [name for name in names if not patterns or matches_any(name, *patterns)]


def matches_any(name: str, *patterns: re.Pattern[str]) -> bool:
    """Return whether the hash `name` matches one of `patterns`."""
    return any(pattern.fullmatch(name) for pattern in patterns)


def write_checkpoint_hold(keyspace: Keyspace, is_held: bool) -> None:
    """Set the hold of `keyspace` for `HOLD_TTL_S` if `is_held`, or else release it."""
    key, transaction = keyspace.build_key(HOLD_KEY), Transaction()
    transaction.delete_key(key)
    if is_held:
        transaction.set_fields(key, {"held": 1})
        transaction.expire_key(key, HOLD_TTL_S)
    keyspace.store.commit(transaction)


def has_checkpoint_hold(keyspace: Keyspace) -> bool:
    """Return whether a backup is reading the checkpoints of `keyspace`."""
    return keyspace.store.count_fields(keyspace.build_key(HOLD_KEY)) > 0
