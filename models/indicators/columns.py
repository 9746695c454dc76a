"""The indicators' column names, which are bandicoot's, and their slots in the kernels' accumulators."""

from itertools import product
from typing import NamedTuple

import numpy as np

WEEK_PARTS, DAY_PARTS = ("allweek", "weekday", "weekend"), ("allday", "day", "night")
SPLITS = tuple(product(WEEK_PARTS, DAY_PARTS))
STATISTICS = ("mean", "std", "median", "skewness", "kurtosis", "min", "max")
STATISTIC_COUNT = len(STATISTICS)


class Indicator(NamedTuple):
    """`name` has a slot for each of its `interactions` and `statistics`, starting at `first_slot`."""

    name: str
    interactions: tuple[str, ...]
    statistics: tuple[str, ...]
    first_slot: int

    @property
    def end_slot(self) -> int:
        return self.first_slot + len(self.interactions) * len(self.statistics)


INDICATORS: list[Indicator] = []


def _declare_indicator(name: str, *interactions: str, statistics: tuple[str, ...] = ("",)) -> int:
    first_slot = INDICATORS[-1].end_slot if INDICATORS else 0
    INDICATORS.append(Indicator(name, interactions or ("",), statistics, first_slot))
    return first_slot


ACTIVE_DAYS = _declare_indicator("active_days", "callandtext")
CONTACTS = _declare_indicator("number_of_contacts", "call", "text")
CALL_DURATION = _declare_indicator("call_duration", "call", statistics=STATISTICS)
NOCTURNAL = _declare_indicator("percent_nocturnal", "call", "text")
INITIATED_CONVERSATIONS = _declare_indicator("percent_initiated_conversations", "callandtext")
INITIATED_CALLS = _declare_indicator("percent_initiated_interactions", "call")
RESPONSE_DELAY = _declare_indicator("response_delay_text", "callandtext", statistics=STATISTICS)
RESPONSE_RATE = _declare_indicator("response_rate_text", "callandtext")
CONTACT_ENTROPY = _declare_indicator("entropy_of_contacts", "call", "text")
BALANCE = _declare_indicator("balance_of_contacts", "call", "text", statistics=STATISTICS)
PER_CONTACT = _declare_indicator("interactions_per_contact", "call", "text", statistics=STATISTICS)
INTEREVENT_TIME = _declare_indicator("interevent_time", "call", "text", statistics=STATISTICS)
PARETO_INTERACTIONS = _declare_indicator("percent_pareto_interactions", "call", "text")
PARETO_DURATIONS = _declare_indicator("percent_pareto_durations", "call")
INTERACTIONS = _declare_indicator("number_of_interactions", "call", "text")
INTERACTIONS_IN = _declare_indicator("number_of_interaction_in", "call", "text")
INTERACTIONS_OUT = _declare_indicator("number_of_interaction_out", "call", "text")
ANTENNAS = _declare_indicator("number_of_antennas")
ANTENNA_ENTROPY = _declare_indicator("entropy_of_antennas")
AT_HOME = _declare_indicator("percent_at_home")
GYRATION_RADIUS = _declare_indicator("radius_of_gyration")
FREQUENT_ANTENNAS = _declare_indicator("frequent_antennas")
CHURN_RATE = _declare_indicator("churn_rate")
DATA_VOLUME = _declare_indicator("data_volume")
SLOT_COUNT = INDICATORS[-1].end_slot


def build_column_layout(brief: bool) -> tuple[list[str], np.ndarray]:
    """Return the column names, and the index (splits, slots) of each slot's `mean` column, or -1.

    The `std` column follows it. `brief` omits the splits, and a distribution's statistics after `std`.

    >>> build_column_layout(brief=True)[0][:2]
    ['active_days__allweek__allday__callandtext__mean', 'active_days__allweek__allday__callandtext__std']
    """
    names: list[str] = []
    column_indices = np.full((1 if brief else len(SPLITS), SLOT_COUNT), -1)
    for name, interactions, statistics, first_slot in INDICATORS:
        splits = [()] if first_slot == CHURN_RATE else SPLITS[: len(column_indices)]
        for split_index, split in enumerate(splits):
            for slot, (interaction, statistic) in enumerate(product(interactions, statistics), first_slot):
                if not (brief and statistic in STATISTICS[2:]):
                    column_indices[split_index, slot] = len(names)
                    prefix = "__".join(filter(None, (name, *split, interaction, statistic)))
                    names += [f"{prefix}__mean", f"{prefix}__std"]
    return names, column_indices


def list_matching_columns(name: str) -> list[str]:
    """Return the column `name`, or else the brief `mean` columns of the indicator `name`, if any.

    >>> list_matching_columns("radius_of_gyration")
    ['radius_of_gyration__allweek__allday__mean']
    """
    if name in build_column_layout(brief=False)[0]:
        return [name]
    return [column for column in build_column_layout(brief=True)[0][::2] if column.split("__")[0] == name]
