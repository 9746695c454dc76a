"""Suppression functions for the answers by geography and metric. See `suppression` for their form.

The activity job has already applied the rule across geographies: where a figure would reveal a withheld one,
its `subscribers` is at most the threshold. A withheld area is omitted, since one record can create a cell.
"""

from itertools import compress
from typing import Any

from celltide import answers
from celltide.layout.keyspace import Keyspace
from celltide.privacy.disclosure import WITHHELD_AREA_MESSAGE, SuppressedError, is_disclosable
from celltide.privacy.suppression import omit_withheld_endpoints


def suppress_shapes(keyspace: Keyspace, answer: answers.Shapes) -> answers.Shapes:
    """Omit the small zones of `answer`. Other shapes come from reference tables, and have no count."""
    features = [
        shape for shape in answer["features"] if is_disclosable(shape["properties"].get("subscribers"))
    ]
    names = {shape["properties"]["area"] for shape in features}
    return answer | {"features": [omit_withheld_endpoints(shape, names) for shape in features]}


def suppress_area_values(keyspace: Keyspace, answer: answers.AreaValues) -> answers.AreaValues:
    """Omit each small area from the parallel lists of `answer`."""
    is_disclosed = list(map(is_disclosable, answer["subscribers"]))
    lists: Any = {
        name: list(compress(values, is_disclosed))
        for name, values in answer.items()
        if isinstance(values, list)
    }
    return answer | lists | {"withheld": is_disclosed.count(False)}


def suppress_congestion(keyspace: Keyspace, answer: answers.Congestion) -> answers.Congestion:
    """Omit the small cells of `answer`."""
    cells = [cell for cell in answer["cells"] if is_disclosable(cell["subscribers"])]
    return answer | {"cells": cells, "withheld": len(answer["cells"]) - len(cells)}


def suppress_track_record(keyspace: Keyspace, answer: answers.TrackRecord) -> answers.TrackRecord:
    """Mask the small slots of `answer`, omit the forecasts of them or from them, and score only the rest.

    Raise `SuppressedError` if every slot is small.
    """
    from celltide.curve_statistics import score_forecasts

    withheld_times = {slot["time"] for slot in answer["slots"] if not is_disclosable(slot["subscribers"])}
    if len(withheld_times) == len(answer["slots"]):
        raise SuppressedError(WITHHELD_AREA_MESSAGE)
    slots = [
        answers.PastSlot(time=slot["time"], value=None, subscribers=None)
        if slot["time"] in withheld_times
        else slot
        for slot in answer["slots"]
    ]
    forecasts = [
        forecast
        for forecast in answer["forecasts"]
        if forecast["time"] not in withheld_times and is_disclosable(forecast["subscribers"])
    ]
    return answer | {
        "slots": slots,
        "forecasts": forecasts,
        "scores": score_forecasts(forecasts),
        "withheld": len(withheld_times),
    }
