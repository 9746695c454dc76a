"""Answers about subscribers, segments and the population."""

from typing import Any, Literal, TypedDict

from celltide.answers.common import Stamp

AbsenceReason = Literal[
    "opted_out",
    "not_client",
    "not_client_or_pending",
    "pending",
    "no_labels",
    "no_labelled_subscriber",
    "too_few_records",
    "no_workplace",
    "no_contacts",
]
PopulationTable = Literal["residents", "workers", "flows", "bias"]


class Demographics(TypedDict):
    """A basis is ``label`` (given, not inferred), ``graph`` or ``features``."""

    age_group: str | None
    age_probabilities: dict[str, float] | None
    age_basis: str | None
    age_seeds: int | None
    age_distance: int | None
    gender: str | None
    gender_probabilities: dict[str, float] | None
    gender_basis: str | None
    gender_seeds: int | None
    gender_distance: int | None
    degree: int
    method: str


class Routine(TypedDict):
    """``presence[day][place]`` is the chance of being there in each hour."""

    home: str | None
    work: str | None
    home_confidence: float | None
    work_confidence: float | None
    group: str | None
    mix: list[float] | None
    presence: dict[str, dict[str, list[float]]] | None


class Profile(Stamp):
    """``subscriber`` is a pseudonym. A model's part is None where it published nothing for them.

    ``absent`` gives the reason for each of age, gender, home and work that has no value.
    """

    subscriber: str
    features: dict[str, int]
    demographics: Demographics | None
    routine: Routine | None
    absent: dict[str, AbsenceReason]


class Friend(TypedDict):
    """``parts`` add up to the score. ``on_net`` is None in a list that release 0.1.0 stored."""

    rank: int
    contact: str
    on_net: bool | None
    score: float
    parts: dict[str, float]


class Friends(Stamp):
    """``absent`` gives the reason for an empty list."""

    subscriber: str
    friends: list[Friend]
    absent: AbsenceReason | None


class SegmentCount(Stamp):
    """``subscribers`` is None where it is withheld, and a lower bound unless it is ``exact``."""

    subscribers: int | None
    exact: bool


class Segment(Stamp):
    """A row for each client: their pseudonym or number, and the attributes that a segment can select."""

    members: list[dict[str, Any]]


class Population(Stamp):
    """Small counts are withheld from these tables for every reader."""

    table: PopulationTable
    rows: list[dict[str, Any]]
