"""Index lookups and selection matrices between cells, areas and zones."""

import numpy as np
import polars as pl
from scipy import sparse


def find_name_indices(queries: list[str] | pl.Series, names: list[str]) -> np.ndarray:
    """Return the index in `names` of each of `queries`, or -1.

    >>> find_name_indices(["b", "z"], ["a", "b"]).tolist()
    [1, -1]
    """
    if isinstance(queries, list) and queries == names:  # as for each shard, unless there are new cells
        return np.arange(len(names))
    encoded = pl.Series(queries, dtype=pl.String).cast(pl.Enum(names), strict=False)
    return encoded.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()


def build_selection_matrix(column_indices: np.ndarray, column_count: int) -> sparse.csr_array:
    """Return a (rows, `column_count`) matrix with a 1 at each row's `column_indices`, unless that is -1."""
    rows = np.flatnonzero(column_indices >= 0)
    return sparse.csr_array(
        (np.ones(len(rows)), (rows, column_indices[rows])), shape=(len(column_indices), column_count)
    )
