"""Homes and workplaces of simulated movers and shift workers: `python -m benchmarks.home_work`."""

import numpy as np

from models.routines.home_work import infer_home_work
from models.routines.profiles import get_location_cells
from tests.support.shift_workers import (
    HOME_CELL,
    NEW_HOME_CELL,
    SHIFT_START_HOURS,
    WORK_CELL,
    simulate_sightings,
)

WEEKEND_DAYS = (5, 6)
SUBSCRIBER_COUNT = 500


def infer_cells(shift: str, day_count: int, **options) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells and the confidences, each (2, subscribers), for `simulate_sightings`' people."""
    visits = simulate_sightings(shift, SUBSCRIBER_COUNT, day_count, **options).to_visits()
    result = infer_home_work(visits, WEEKEND_DAYS)
    return get_location_cells(visits, result.location), result.confidence


def main() -> None:
    for rate in (8, 2):
        print(f"Simulated, {SUBSCRIBER_COUNT} people for each figure, {rate} records a day on average")
        for shift in SHIFT_START_HOURS:
            (home, work), confidence = infer_cells(shift, 28, records_per_day=rate)
            expected_work = -1 if shift == "none" else WORK_CELL
            moved, away = (
                infer_cells(shift, 90, records_per_day=rate, absence=(90 - days, 90))[0][0]
                for days in (14, 7)
            )
            print(
                f"  shift {shift}: home {np.mean(home == HOME_CELL):.3f}"
                f" (confidence {confidence[0].mean():.2f}),"
                f" work {np.mean(work == expected_work):.3f} ({confidence[1].mean():.2f});"
                f" new home 14 days after a move {np.mean(moved == NEW_HOME_CELL):.3f};"
                f" old home after a week away {np.mean(away == HOME_CELL):.3f}"
            )


if __name__ == "__main__":
    main()
