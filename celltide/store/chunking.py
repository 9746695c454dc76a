"""Committing many rows without blocking the store's other clients."""

from collections.abc import Iterator
from typing import Any

from celltide.store.interface import Store, Transaction

MAX_COMMIT_ROWS = 4000  # about 7 ms in Redis


def commit_in_chunks(store: Store, transaction: Transaction) -> None:
    """Apply the writes of `transaction` in order, at most `MAX_COMMIT_ROWS` rows or deletions to a commit.

    Every commit checks the preconditions. Writes that follow the last row or deletion are in the last commit.
    """
    chunk, total_row_count = Transaction(), 0
    for operation, row_count in _split_operations(transaction):
        if total_row_count + row_count > MAX_COMMIT_ROWS:
            chunk.preconditions += transaction.preconditions
            store.commit(chunk)
            chunk, total_row_count = Transaction(), 0
        chunk.operations.append(operation)
        total_row_count += row_count
    chunk.preconditions += transaction.preconditions
    store.commit(chunk)


def _split_operations(transaction: Transaction) -> Iterator[tuple[tuple[str, str, Any], int]]:
    for action, key, argument in transaction.operations:
        if action == "put_rows":
            for start in range(0, len(argument[0]), MAX_COMMIT_ROWS):
                fields, rows = (matrix[start : start + MAX_COMMIT_ROWS] for matrix in argument)
                yield (action, key, (fields, rows)), len(rows)
        elif action == "remove":
            for start in range(0, len(argument), MAX_COMMIT_ROWS):
                fields = argument[start : start + MAX_COMMIT_ROWS]
                # The empty field is no row: `rename_key` must delete it in the commit that renames.
                yield (action, key, fields), len(fields) - fields.count(b"")
        else:
            yield (action, key, argument), 0
