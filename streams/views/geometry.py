"""Each cell's coverage polygon, and the grid squares that share its activity."""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy import sparse

from models.grouped import expand_group_ids

METRES_PER_DEGREE = 111_195
SQUARE_SIDE_M = 235
MAX_SQUARES = 10_500
# A mast's reach is 1.5 times the distance to its fourth nearest neighbour, clipped to this range.
REACH_FACTOR, REACH_NEIGHBOUR_RANK = 1.5, 4
REACH_RANGE_M = (300.0, 5000.0)
SINGLE_MAST_REACH_M = 1000.0
# A sector covers half the angle to the next sector on either side, and nothing behind its antenna.
MAX_SECTOR_HALF_ANGLE = 90.0
# Smaller overlaps are rounding errors along a shared border.
MIN_OVERLAP_SHARE = 1e-6


@dataclass(frozen=True)
class PlanarProjection:
    """An equirectangular projection. Its latitude is a whole degree, so small edits do not change it."""

    metres_per_degree: np.ndarray

    @classmethod
    def from_latitudes(cls, latitudes: np.ndarray) -> PlanarProjection:
        """Return the projection centred on the median of `latitudes`."""
        latitude = np.clip(np.round(np.nanmedian(latitudes)), -85, 85)
        return cls(METRES_PER_DEGREE * np.array([np.cos(np.radians(latitude)), 1.0]))

    def to_metres(self, degrees: np.ndarray) -> np.ndarray:
        """Project `degrees`, of shape (..., 2) with longitude first, to metres."""
        return degrees * self.metres_per_degree

    def to_degrees(self, metres: np.ndarray) -> np.ndarray:
        """Convert `metres`, of shape (..., 2), to longitude and latitude."""
        return (metres / self.metres_per_degree).round(6)


def compute_coverage(masts_m: np.ndarray) -> np.ndarray:
    """Return the Voronoi polygon of each of the distinct `masts_m` (masts, 2), clipped to its reach."""
    from scipy.spatial import KDTree

    points = shapely.points(masts_m)
    if len(points) < 2:
        return shapely.buffer(points, SINGLE_MAST_REACH_M)
    distance_m = KDTree(masts_m).query(masts_m, [min(REACH_NEIGHBOUR_RANK + 1, len(points))])[0][:, 0]
    reach = shapely.buffer(points, np.clip(REACH_FACTOR * distance_m, *REACH_RANGE_M))
    extent = shapely.box(*shapely.total_bounds(reach))
    regions = shapely.voronoi_polygons(shapely.multipoints(points), extend_to=extent, ordered=True)
    return shapely.intersection(shapely.make_valid(shapely.get_parts(regions)), reach)


def build_sector_wedges(masts_m: np.ndarray, mast_indices: np.ndarray, azimuths: np.ndarray) -> np.ndarray:
    """Return a polygon for each sector that holds its directions, out to beyond any mast's reach.

    `mast_indices` (sectors,) index `masts_m` (masts, 2). `azimuths` are in degrees clockwise from north.
    Sectors with equal mast and azimuth, such as two frequency bands, get the same wedge.
    """
    (mast, azimuth), inverse = np.unique([mast_indices, azimuths % 360], axis=1, return_inverse=True)
    is_first, is_last = np.diff(mast, prepend=-1) != 0, np.diff(mast, append=-1) != 0
    previous, following = np.roll(azimuth, 1), np.roll(azimuth, -1)
    previous[is_first], following[is_last] = azimuth[is_last] - 360, azimuth[is_first] + 360
    start = azimuth - np.minimum((azimuth - previous) / 2, MAX_SECTOR_HALF_ANGLE)
    end = azimuth + np.minimum((following - azimuth) / 2, MAX_SECTOR_HALF_ANGLE)
    angles = np.radians(np.linspace(start, end, 5, axis=1))
    apex = masts_m[mast.astype(np.intp), None]
    arc = apex + 2 * REACH_RANGE_M[1] * np.stack([np.sin(angles), np.cos(angles)], axis=2)
    return shapely.polygons(np.concatenate([apex, arc], axis=1))[inverse]


def locate_points(points: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """Return the index of the last of `shapes` that covers each of `points`, or -1."""
    point, shape = shapely.STRtree(shapes).query(points, "intersects")
    shape_indices = np.full(len(points), -1)
    np.maximum.at(shape_indices, point, shape)
    return shape_indices


def _list_squares(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted, distinct rows and columns in `boxes` (n, 4: west, south, east, north; inclusive)."""
    west, south, east, north = boxes.T
    widths, min_column, column_count = east - west + 1, west.min(), east.max() - west.min() + 1
    starts = np.concatenate([[0], np.cumsum(widths * (north - south + 1))])
    box = expand_group_ids(starts)
    rows, columns = np.divmod(np.arange(starts[-1]) - starts[box], widths[box])
    keys = np.unique((south[box] + rows) * column_count + west[box] - min_column + columns)
    return keys // column_count, keys % column_count + min_column


def build_automatic_grid(coverage: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the names and shapes of the squares that intersect the `coverage` polygons.

    Squares lie on a global lattice and are named by their coordinates on it, so a new mast renames none.
    """
    multiple = max(1, int(np.sqrt(shapely.area(coverage).sum() / MAX_SQUARES) / SQUARE_SIDE_M))
    tree = shapely.STRtree(coverage)
    while True:
        side_m = multiple * SQUARE_SIDE_M
        row, column = _list_squares(np.floor(shapely.bounds(coverage) / side_m).astype(int))
        squares = shapely.box(column * side_m, row * side_m, (column + 1) * side_m, (row + 1) * side_m)
        square_indices = np.unique(tree.query(squares, "intersects")[0])
        # Scattered masts need a square each, however large it is.
        if len(square_indices) <= MAX_SQUARES or side_m > 20 * REACH_RANGE_M[1]:
            coordinates = zip(column[square_indices].tolist(), row[square_indices].tolist(), strict=True)
            return [f"{'EW'[x < 0]}{abs(x)}{'NS'[y < 0]}{abs(y)}" for x, y in coordinates], squares[
                square_indices
            ]
        multiple += 1


def compute_overlap_shares(masts_m: np.ndarray, coverage: np.ndarray, shapes: np.ndarray) -> sparse.csr_array:
    """Return the share of each mast's activity in each of `shapes`, as (masts, shapes).

    `coverage` holds the polygons of `masts_m`. The shares of a mast inside the grid sum to 1. A mast outside
    it contributes only the part of its coverage that overlaps the grid.
    """
    tree = shapely.STRtree(shapes)
    mast, shape = tree.query(coverage, "intersects")
    shapely.prepare(coverage)
    overlap, is_partial = (
        shapely.area(shapes[shape]),
        ~shapely.contains_properly(coverage[mast], shapes[shape]),
    )
    overlap[is_partial] = shapely.area(
        shapely.intersection(coverage[mast[is_partial]], shapes[shape[is_partial]])
    )
    coverage_m2 = shapely.area(coverage)
    is_significant = overlap > MIN_OVERLAP_SHARE * np.minimum(coverage_m2[mast], shapely.area(shapes[shape]))
    mast, shape, overlap = mast[is_significant], shape[is_significant], overlap[is_significant]
    on_grid = tree.query(shapely.points(masts_m), "intersects")[0]
    coverage_m2[on_grid] = np.bincount(mast, overlap, len(coverage_m2))[on_grid]
    return sparse.csr_array((overlap / coverage_m2[mast], (mast, shape)), shape=(len(coverage), len(shapes)))


def compute_adjacency(shapes: np.ndarray) -> sparse.csr_array:
    """Return the adjacency matrix of `shapes`, corners included. A 1 m tolerance covers rounding gaps."""
    first, second = shapely.STRtree(shapes).query(shapes, "dwithin", distance=1.0)
    is_distinct = first != second
    return sparse.csr_array(
        (np.ones(is_distinct.sum()), (first[is_distinct], second[is_distinct])), shape=(len(shapes),) * 2
    )
