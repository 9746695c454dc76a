"""Feed quality: daily volumes, gaps, unknown cells and likely spammers."""

from streams.jobs.feature import Export, Feature, ShardJobSpec

FEATURE = Feature(
    shard_jobs={"quality": ShardJobSpec("streams.jobs.quality.job:QualityJob")},
    exports={
        "quality": Export("streams.jobs.quality.exports:export_quality"),
        "spammers": Export("streams.jobs.quality.exports:export_spammers"),
    },
)
