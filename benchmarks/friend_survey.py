"""Closeness from calls only, against the close friends named in MIT's Social Evolution study.

    python -m benchmarks.friend_survey DIRECTORY

DIRECTORY holds Calls.csv and RelationshipsFromSurveys.csv, from data/ of the GitHub repository
andrew-reece/cs171-final-project. A respondent's contacts in the study are ranked by whether they were named
as a close friend. Calls with other people are ingested too, and have no rating.
"""

import sys
import tempfile
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.closeness import cross_validate
from models.closeness import ranking, weighted_score
from streams.admin.load import load_table
from streams.jobs.closeness.contacts import CALL_COLUMNS
from streams.jobs.closeness.ratings import RatedEdges, read_rated_edges
from streams.jobs.closeness.scoring import EgoNetworkStats
from streams.jobs.routines.homes import HomeWorkReader
from streams.runtime.ingest.pipeline import ingest_files
from streams.views.edge_details import EdgeDetailView
from streams.views.graph import GraphView
from tests.support.engine_harness import create_namespace

# By name: the last day, the days of calls, and the earliest survey whose answers count.
PERIODS = {
    "90 days to the survey of 2008-12-13": (date(2008, 12, 13), 90, date(2008, 12, 13)),
    "90 days to the survey of 2009-03-05": (date(2009, 3, 5), 90, date(2009, 3, 5)),
    "90 days to the survey of 2009-05-18": (date(2009, 5, 18), 90, date(2009, 5, 18)),
    "the whole study, named in any survey": (date(2009, 6, 30), 300, date(2008, 9, 9)),
}


def read_rated_period(directory: Path, last_day: date, day_count: int, first_survey: date) -> RatedEdges:
    """Ingest `day_count` days of calls up to `last_day`, rated by the surveys since `first_survey`."""
    outsider, is_answered = "x" + pl.col("dest_phone_hash"), pl.col("duration").cast(int) > 0
    calls = pl.read_csv(directory / "Calls.csv", infer_schema=False).select(
        time=pl.col("time_stamp").str.to_datetime(),
        caller=pl.coalesce("p" + pl.col("user_id"), outsider),
        callee=pl.coalesce("p" + pl.col("dest_user_id_if_known"), outsider),
        kind=pl.when(is_answered).then(pl.lit("call")).otherwise(pl.lit("missed")),
        duration=pl.when(is_answered).then("duration"),
    )
    calls = calls.filter(pl.col("time").dt.date().is_between(last_day - timedelta(day_count - 1), last_day))
    surveys = (
        pl.read_csv(directory / "RelationshipsFromSurveys.csv", try_parse_dates=True)
        .filter(pl.col("survey.date").is_between(first_survey, last_day))
        .select(subscriber="id.A", contact="id.B", score=pl.col("relationship") == "CloseFriend")
    )
    pairs = surveys.select("subscriber").unique().join(surveys.select("contact").unique(), how="cross")
    scores = surveys.group_by("subscriber", "contact").agg(pl.col("score").any())
    with tempfile.TemporaryDirectory() as name:
        output_directory = Path(name)
        namespace = create_namespace(output_directory / "study.db", timezone="UTC", window_days=day_count)
        calls.write_parquet(output_directory / "calls.parquet")
        ingest_files(namespace, [output_directory / "calls.parquet"])
        ratings = pairs.join(scores, ["subscriber", "contact"], "left").select(
            pl.format("p{}", "subscriber").alias("subscriber"),
            pl.format("p{}", "contact").alias("contact"),
            score=1 + 9 * pl.col("score").fill_null(False),
        )
        ratings.filter(pl.col("subscriber") != pl.col("contact")).write_csv(output_directory / "ratings.csv")
        load_table(namespace, "ratings", [output_directory / "ratings.csv"])
        graph_view = GraphView(namespace, EdgeDetailView)
        ego_stats = EgoNetworkStats(graph_view, namespace.settings.max_degree)
        return read_rated_edges(namespace, ego_stats, HomeWorkReader(namespace, graph_view).read_cells)


def main(directory: Path) -> None:
    for name, period in PERIODS.items():
        edges = read_rated_period(directory, *period)
        closer, farther = pairs = ranking.find_ordered_pairs(edges.subscriber, edges.rating)
        default = weighted_score.WeightedScoreModel().predict(edges.features)
        call_count = edges.edge_counts[:, CALL_COLUMNS].sum(axis=1)
        lead = (
            np.sign(default[closer] - default[farther]) - np.sign(call_count[closer] - call_count[farther])
        ) / 2
        # One respondent's pairs are not independent, so the standard error is clustered by respondent.
        error = np.linalg.norm(np.bincount(edges.subscriber[closer], lead - lead.mean())) / len(lead)
        print(
            f"{name}: {len(np.unique(edges.subscriber[closer]))} people, {len(lead)} pairs\n"
            f"  default {ranking.compute_pairwise_accuracy(default, pairs):.3f};"
            f" fitted on other people {cross_validate(edges):.3f};"
            f" call count {ranking.compute_pairwise_accuracy(call_count, pairs):.3f};"
            f" the default's lead {lead.mean():.3f}, standard error {error:.3f}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
