"""The simulated operator's reference tables, and the ground truth."""

from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl

from streams.simulator.city import START, City, format_cell_name, format_phone_number
from streams.simulator.geography import ZONES
from streams.simulator.people import POPULATION_SHARES, ROUTINES

LABELLED_SHARE = 0.2
RATER_SHARE = 0.1
MAX_RATERS = 2000
# In the order of `ZONES`, then of the corners.
DISTRICT_NAMES = (
    *("Old Town", "Exchange", "Campus", "Market", "Foundry", "Canals"),
    *("Southwest", "Southeast", "Northwest", "Northeast"),
)
MIN_CAPACITY_EVENTS, CAPACITY_HEADROOM = 10, (1.1, 3.0)


def build_cells(city: City) -> pl.DataFrame:
    """Return `cell`, `latitude` and `longitude` for each cell of `city`."""
    latitude, longitude = city.geography.to_degrees(city.geography.cell_xy)
    table = pl.DataFrame({"cell": np.arange(len(latitude)), "latitude": latitude, "longitude": longitude})
    return table.with_columns(cell=format_cell_name(pl.col("cell")))


def build_grid(city: City) -> dict[str, Any]:
    """Return GeoJSON squares over `city`, numbered by row from 1 in the south-west, as in Milan's grid."""
    side = city.geography.squares_per_side
    ticks = np.linspace(-0.5, 0.5, side + 1)
    latitude, longitude = (
        axis.tolist() for axis in city.geography.to_degrees(np.column_stack([ticks, ticks]))
    )
    features = []
    for area, (row, column) in enumerate(np.ndindex(side, side), start=1):
        ring = [
            [longitude[column + x], latitude[row + y]] for x, y in [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]
        ]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        features.append({"type": "Feature", "id": area, "properties": {"area": area}, "geometry": geometry})
    return {"type": "FeatureCollection", "features": features}


def build_districts(city: City) -> dict[str, Any]:
    """Return GeoJSON districts that tile `city`: one around each zone, and one in each corner."""
    import shapely

    corners = 0.46 * np.array([(-1, -1), (1, -1), (-1, 1), (1, 1)])
    bounds = shapely.box(-0.5, -0.5, 0.5, 0.5)
    centres = shapely.multipoints(np.vstack([city.geography.zone_xy, corners]))
    shapes = shapely.get_parts(shapely.voronoi_polygons(centres, extend_to=bounds, ordered=True))
    shapes = shapely.transform(
        shapely.intersection(shapes, bounds), lambda xy: np.column_stack(city.geography.to_degrees(xy)[::-1])
    )
    features = [
        {"type": "Feature", "properties": {"area": name}, "geometry": shape.__geo_interface__}
        for name, shape in zip(DISTRICT_NAMES, shapes, strict=True)
    ]
    return {"type": "FeatureCollection", "features": features}


def build_cells_with_capacity(city: City) -> pl.DataFrame:
    """Return `build_cells` of `city`, with `capacity_events` that some cells approach at peak."""
    records = city.records(START + timedelta(days=1), START + timedelta(days=2))
    hourly_loads = records.group_by("cell", pl.col("time").dt.hour()).agg(load=pl.len() / 6)
    cells = build_cells(city).join(
        hourly_loads.group_by("cell").agg(pl.col("load").max()), "cell", "left", maintain_order="left"
    )
    headroom = np.random.default_rng([city.seed, 7]).uniform(*CAPACITY_HEADROOM, len(cells))
    capacity = MIN_CAPACITY_EVENTS + pl.col("load").fill_null(0) * pl.Series(headroom)
    return cells.with_columns(capacity_events=capacity.round_sig_figs(2).cast(pl.Int64)).drop("load")


def build_customers(city: City) -> pl.DataFrame:
    """Return `subscriber` for every client of `city`."""
    return pl.select(subscriber=format_phone_number(pl.int_range(city.residents.client_count)))


def build_labels(city: City) -> pl.DataFrame:
    """Return `subscriber`, `age` and `gender` for a random fifth of the clients of `city`."""
    is_labelled = np.random.default_rng([city.seed, 4]).random(city.residents.client_count) < LABELLED_SHARE
    return build_true_subscribers(city).filter(is_labelled).select("subscriber", "age", "gender")


def build_ratings(city: City) -> pl.DataFrame:
    """Return `subscriber`, `contact` and `score`: noisy closeness ratings by a panel of clients of `city`."""
    rater_count = min(int(np.ceil(RATER_SHARE * city.residents.client_count)), MAX_RATERS)
    rated = _build_closeness_table(city, rater_count)
    error = pl.Series(np.random.default_rng([city.seed, 5]).normal(0, 0.8, len(rated)))
    score = (pl.col("closeness") + error).round().clip(1, 10).cast(pl.Int32)
    return rated.select("subscriber", "contact", score=score)


def build_survey(city: City) -> pl.DataFrame:
    """Return `group` and `share`: the routine shares of the whole population of `city`."""
    return pl.DataFrame({"group": ROUTINES, "share": POPULATION_SHARES})


def build_true_subscribers(city: City) -> pl.DataFrame:
    """Return `age`, `gender`, `routine`, `home` and `work` for every client of `city`."""
    residents = city.residents
    attributes = {
        "age": residents.age,
        "female": residents.is_female,
        "routine": residents.routine,
        "home": residents.home_cell,
        "work": residents.work_cell,
    }
    return pl.DataFrame(
        {name: values[: residents.client_count] for name, values in attributes.items()}
    ).select(
        subscriber=format_phone_number(pl.int_range(pl.len())),
        age="age",
        gender=pl.when("female").then(pl.lit("female")).otherwise(pl.lit("male")),
        routine=pl.lit(pl.Series(ROUTINES)).gather(pl.col("routine")),
        home=format_cell_name(pl.col("home")),
        work=format_cell_name(pl.col("work")),
    )


def build_true_closeness(city: City) -> pl.DataFrame:
    """Return `subscriber`, `contact` and `closeness`, from 1 to 10, for each client's edges in `city`."""
    return _build_closeness_table(city, city.residents.client_count)


def true_zones(city: City) -> pl.DataFrame:
    """Return each `zone` of `city`: its centroid's `latitude` and `longitude`, and Gaussian `radius_m`."""
    geography = city.geography
    latitude, longitude = geography.to_degrees(geography.zone_xy)
    radius_m = (geography.zone_radius * geography.width_m).round()
    return pl.DataFrame(
        {"zone": list(ZONES), "latitude": latitude, "longitude": longitude, "radius_m": radius_m}
    )


def _build_closeness_table(city: City, client_count: int) -> pl.DataFrame:
    """Return the edges of the first `client_count` residents, who are a uniform random sample."""
    social_graph = city.social_graph
    directed_edges = pl.concat(
        pl.DataFrame({"subscriber": source, "contact": target, "closeness": social_graph.closeness})
        for source, target in [
            (social_graph.source, social_graph.target),
            (social_graph.target, social_graph.source),
        ]
    )
    return (
        directed_edges.filter(pl.col("subscriber") < client_count)
        .sort("subscriber", "contact")
        .with_columns(format_phone_number(pl.col("subscriber", "contact")), pl.col("closeness").round(2))
    )
