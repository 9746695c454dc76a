"""Reference tables in the store: each is one compressed Arrow file, with a digest as its version."""

from collections.abc import Iterable
from io import BytesIO

import polars as pl

from celltide.errors import FencedError
from celltide.layout import opt_outs
from celltide.layout import reference_tables as layout
from celltide.layout.erasure import read_erased_pseudonyms
from celltide.namespace import Namespace
from celltide.store import Transaction
from streams.sources.reference_tables.schemas import CAPACITY_COLUMNS

PSEUDONYM_COLUMNS = ("subscriber", "contact")  # in any table, these columns hold pseudonyms
# By table, the optional columns that a stored one may lack.
APPENDED_COLUMNS = {
    "cells": {"site": pl.String()} | dict.fromkeys(("azimuth", *CAPACITY_COLUMNS), pl.Float64())
}


def read_table(namespace: Namespace, name: str) -> pl.DataFrame | None:
    """Return the table `name`, or None if it was never loaded.

    `streams.sources.reference_tables.schemas` lists its columns.
    """
    arrow_file = layout.read_table(namespace, name)
    if arrow_file is None:
        return None
    table = pl.read_ipc(arrow_file)
    appended_columns = APPENDED_COLUMNS.get(name, {}).items()
    return table.with_columns(
        pl.lit(None, dtype).alias(column) for column, dtype in appended_columns if column not in table
    )


def read_table_versions(namespace: Namespace) -> dict[str, str]:
    """Return a digest of each table that is loaded in `namespace`, by name."""
    return layout.read_versions(namespace)


def write_table(namespace: Namespace, name: str, table: pl.DataFrame) -> pl.DataFrame:
    """Replace the table `name` with `table`, which holds phone numbers.

    Return the stored form, which has pseudonyms and no erased subscriber.
    """
    for column in set(PSEUDONYM_COLUMNS).intersection(table.columns):
        phone_numbers = table[column].unique()
        pseudonyms = pl.Series(namespace.secret.compute_pseudonyms(phone_numbers.to_list()))
        table = table.with_columns(
            pl.col(column).replace_strict(phone_numbers, pseudonyms, return_dtype=pl.UInt64)
        )
    # The numbers' order would leak information about them.
    party_columns = [column for column in PSEUDONYM_COLUMNS if column in table.columns]
    table = _drop_subscribers(
        table.sort(party_columns) if party_columns else table, read_erased_pseudonyms(namespace)
    )
    replace_table(namespace, name, table)
    return table


def replace_table(namespace: Namespace, name: str, table: pl.DataFrame) -> None:
    """Replace the table `name` of `namespace` with `table`, which is already in the stored form."""
    namespace.store.commit(_build_replace_transaction(namespace, name, table))


def erase_subscribers(namespace: Namespace, pseudonyms: Iterable[int]) -> None:
    """Delete every row of every table that names one of `pseudonyms`."""
    erased = list(pseudonyms)
    for name, version in read_table_versions(namespace).items():
        table = read_table(namespace, name)
        if table is not None and (retained_rows := _drop_subscribers(table, erased)).height < table.height:
            transaction = _build_replace_transaction(namespace, name, retained_rows)
            layout.require_version(namespace, transaction, name, version)
            try:
                namespace.store.commit(transaction)
            except FencedError:  # a table was loaded concurrently
                return erase_subscribers(namespace, erased)


def _drop_subscribers(table: pl.DataFrame, pseudonyms: list[int]) -> pl.DataFrame:
    erased = pl.Series(pseudonyms, dtype=pl.UInt64).implode()
    for column in set(PSEUDONYM_COLUMNS).intersection(table.columns):
        table = table.filter(~pl.col(column).is_in(erased))
    return table


def _build_replace_transaction(namespace: Namespace, name: str, table: pl.DataFrame) -> Transaction:
    buffer = BytesIO()
    # The oldest layout copies strings, so that no bytes of dropped rows stay behind in a shared buffer.
    table.rechunk().write_ipc(buffer, compression="zstd", compat_level=pl.CompatLevel.oldest())
    transaction = Transaction()
    layout.write_table(namespace, transaction, name, buffer.getvalue())
    if name == "customers":
        opt_outs.replace_opt_outs(namespace, transaction, table.filter("opted_out")["subscriber"].to_numpy())
    return transaction
