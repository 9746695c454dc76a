"""Each series' share in the areas of a derived geography, in the hash ``weights:GEOGRAPHY:activity``.

``VERSION:CHUNK`` holds a `WEIGHT_FIELDS` row for each series in each of the chunk's areas. Cells move, so the
summary of `celltide.layout.curves` lists a version for each period of the past week.
"""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np

from celltide.layout.chunked_rows import AREAS_PER_CHUNK, Fields, list_chunks
from celltide.layout.curves import WEIGHTS_KEY, CurveTable
from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction

if TYPE_CHECKING:
    from scipy import sparse

WEIGHT_FIELDS: Fields = [("area", "<u4"), ("series", "<u4"), ("weight", "<f4")]


def encode_weights(weights: sparse.csr_array) -> list[bytes]:
    """Return the value of each chunk of `weights`, which has shape (series, areas)."""
    by_area = weights.tocsc().tocoo()
    rows = np.empty(by_area.nnz, WEIGHT_FIELDS)
    (rows["series"], rows["area"]), rows["weight"] = by_area.coords, by_area.data
    first_areas = np.array(list_chunks(weights.shape[1])[1:]) * AREAS_PER_CHUNK
    return [chunk.tobytes() for chunk in np.split(rows, np.searchsorted(rows["area"], first_areas))]


def read_weights(
    keyspace: Keyspace, geography: str, version: str, area_indices: np.ndarray
) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the series in the ascending `area_indices` of `geography`, and their weights (series, areas).

    `LookupError` is raised if `keyspace` no longer has `version`.
    """
    from scipy import sparse

    names = [f"{version}:{chunk}" for chunk in np.unique(area_indices // AREAS_PER_CHUNK).tolist()]
    (values,) = keyspace.store.read([(_build_key(keyspace, geography), names)])
    rows = np.frombuffer(b"".join(values[name.encode()] for name in names), WEIGHT_FIELDS)
    rows = rows[np.isin(rows["area"], area_indices)]
    series_indices, series_ranks = np.unique(rows["series"], return_inverse=True)
    coordinates = series_ranks, np.searchsorted(area_indices, rows["area"])
    shape = len(series_indices), len(area_indices)
    return series_indices, sparse.csr_array((rows["weight"].copy(), coordinates), shape)


def replace_weights(
    keyspace: Keyspace,
    transaction: Transaction,
    geography: str,
    new_versions: Mapping[str, list[bytes]],
    retained_versions: Collection[str],
) -> None:
    """Make `transaction` leave `geography` in `keyspace` with only `retained_versions`.

    `new_versions` has the result of `encode_weights` for those that may not be stored yet.
    """
    key = _build_key(keyspace, geography)
    fields = {
        name.decode(): value for page in keyspace.store.scan_bounded(key) for name, value in page.items()
    }
    for version, chunks in new_versions.items():
        fields |= {f"{version}:{chunk}": value for chunk, value in enumerate(chunks)}
    transaction.replace_key(
        key, {name: value for name, value in fields.items() if name.partition(":")[0] in retained_versions}
    )


def _build_key(keyspace: Keyspace, geography: str) -> str:
    return CurveTable(geography, "activity").build_key(keyspace, WEIGHTS_KEY)
