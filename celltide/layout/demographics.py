"""Subscribers' likely age group and gender.

The hash ``demographics`` holds one packed little-endian row under the pseudonym of each subscriber who
may be published and has a prediction. Age comes first, then gender, each as:

============= ====================================================================
probabilities float32 for each class; NaN where there is no prediction
answer        int8: the likeliest class, or -1
basis         uint8: an index into ``BASES``
seeds         uint32: contacts who have a label
distance      int32: hops to the nearest label, or -1 where none can be reached
============= ====================================================================

Then come the degree (uint32) and the method (uint8, an index into ``METHODS``).
"""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from celltide.layout import subscriber_rows
from celltide.layout.keyspace import Keyspace
from celltide.layout.pseudonym_fields import encode_pseudonym, encode_pseudonyms
from celltide.store import Transaction

if TYPE_CHECKING:
    import numpy as np

KEY, STAGING_KEY = "demographics", "demographics:staging:rows"
CLASSES = {"age": ("<25", "25-34", "35-49", "50+"), "gender": ("female", "male")}
BASES = (None, "label", "graph", "features")
METHODS = ("learned", "ml", "svm", "rdif", "ml+rdif")

_ROW_STRUCT = struct.Struct("<4fbBIi2fbBIiIB")


def get_row_dtype() -> np.dtype:
    """Return a row's structured dtype."""
    import numpy as np

    shared_fields = [("answer", "i1"), ("basis", "u1"), ("seeds", "<u4"), ("distance", "<i4")]
    attributes = [
        (name, [("probabilities", "<f4", len(names)), *shared_fields]) for name, names in CLASSES.items()
    ]
    return np.dtype([*attributes, ("degree", "<u4"), ("method", "u1")])


def read_prediction(keyspace: Keyspace, pseudonym: int) -> dict[str, Any] | None:
    """Return the prediction for `pseudonym` in `keyspace`. An unlabelled attribute has only None values."""
    data = keyspace.store.get(keyspace.build_key(KEY), encode_pseudonym(pseudonym))
    if not data:
        return None
    row = _ROW_STRUCT.unpack(data)
    return {
        **_decode_attribute("age", "age_group", row[:8]),
        **_decode_attribute("gender", "gender", row[8:14]),
        "degree": row[14],
        "method": METHODS[row[15]],
    }


def _decode_attribute(name: str, output_key: str, values: Sequence[Any]) -> dict[str, Any]:
    *probabilities, answer, basis, seeds, distance = values
    by_class = {class_name: round(p, 6) for class_name, p in zip(CLASSES[name], probabilities, strict=True)}
    return {
        output_key: CLASSES[name][answer] if basis else None,
        f"{name}_probabilities": by_class if basis else None,
        f"{name}_basis": BASES[basis],
        f"{name}_seeds": seeds if basis else None,
        f"{name}_distance": distance if distance >= 0 else None,
    }


def read_all_predictions(keyspace: Keyspace) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted pseudonyms published in `keyspace`, and a row of `get_row_dtype` for each."""
    return subscriber_rows.read_all_rows(keyspace, KEY, get_row_dtype())


def read_rows(keyspace: Keyspace, pseudonyms: np.ndarray) -> np.ndarray:
    """Return the row in `keyspace` of each of `pseudonyms`. An absent row's answers are -1."""
    return subscriber_rows.read_rows(keyspace, KEY, pseudonyms, get_row_dtype())


def replace_predictions(
    keyspace: Keyspace, transaction: Transaction, pseudonyms: np.ndarray, rows: np.ndarray
) -> None:
    """Make `transaction` replace all predictions in `keyspace` with the `rows` of `pseudonyms`.

    The rows are staged and then renamed, so readers see the old hash or the new one even if the transaction
    is committed in chunks.
    """
    staging_key = keyspace.build_key(STAGING_KEY)
    transaction.delete_key(staging_key)
    transaction.set_rows(staging_key, pseudonyms, rows)
    transaction.rename_key(staging_key, keyspace.build_key(KEY))
    subscriber_rows.record_replacement(keyspace, transaction, KEY)


def write_predictions(
    keyspace: Keyspace, transaction: Transaction, pseudonyms: np.ndarray, rows: np.ndarray
) -> None:
    """Make `transaction` store `rows`, of `get_row_dtype`, under `pseudonyms` in `keyspace`."""
    transaction.set_rows(keyspace.build_key(KEY), pseudonyms, rows)


def delete_predictions(keyspace: Keyspace, transaction: Transaction, pseudonyms: np.ndarray) -> None:
    """Make `transaction` delete `pseudonyms` in `keyspace`, from any staged rows too."""
    for name in (KEY, STAGING_KEY):
        transaction.delete_fields(keyspace.build_key(name), encode_pseudonyms(pseudonyms))


def delete_all_predictions(keyspace: Keyspace, transaction: Transaction) -> None:
    transaction.delete_key(keyspace.build_key(KEY))
    subscriber_rows.record_replacement(keyspace, transaction, KEY)
