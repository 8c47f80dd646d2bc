import math

import pytest
from obstore.store import MemoryStore

from elastictrain.common.protocol import SavePolicy
from elastictrain.storage import checkpoints, layout
from elastictrain.storage.bucket import Bucket, BucketError
from elastictrain.storage.checkpoints import Commit, ManifestLog, StoredFile, Superseded


class LossyBucket(Bucket):
    loses_reply = False

    def create(self, key, record):
        created = super().create(key, record)
        if self.loses_reply:
            self.loses_reply = False
            raise BucketError("The reply was lost.")
        return created


@pytest.fixture
def bucket():
    return LossyBucket(MemoryStore(), "memory:")


class Writer:
    """Node 0 of a generation."""

    def __init__(self, bucket, generation, **claim):
        self.bucket, self.generation, self.saves = bucket, generation, 0
        self.log = ManifestLog(bucket, 0, generation, SavePolicy(keep=2))
        self.log.claim(0.0, **claim)

    @property
    def restored(self):
        return self.log.base and self.log.base.commit.step

    def upload(self, step):
        self.saves += 1
        key = f"{layout.save(0, self.generation, self.saves)}/step-{step}"
        self.bucket.put(key, b".")
        return [StoredFile("model", 1, "", 0, key)]

    def save(self, step, metric=None, also=()):
        manifest = self.log.commit([*also, *self.upload(step)], 0.0, step, metric)
        self.log.prune(self.saves)
        return manifest


def stored(bucket):
    return [int(key.rpartition("-")[2]) for key in bucket.sizes(layout.files(0))]


@pytest.mark.parametrize(
    ("metrics", "keep", "goal", "kept"),
    [
        ([None, None, None], 2, "min", [1, 2]),
        ([None, None, None], 5, "min", [0, 1, 2]),
        ([1, 5, 4, 3], 2, "min", [0, 2, 3]),
        ([1, 5, 4, 3], 2, "max", [1, 2, 3]),
        ([5, 4, 3, 1], 2, "min", [2, 3]),
        ([1, 1, 4, 3], 2, "min", [0, 2, 3]),
        ([math.nan, 2, 4, 3], 2, "min", [1, 2, 3]),
        ([0, None, math.nan, None], 2, "max", [0, 2, 3]),
    ],
)
def test_the_newest_and_the_best_are_kept(metrics, keep, goal, kept):
    made = [Commit(number, number, metric=metric) for number, metric in enumerate(metrics)]
    assert [c.number for c in checkpoints.to_keep(made, SavePolicy(keep=keep, goal=goal))] == kept


def test_retention_reaches_across_generations(bucket):
    first = Writer(bucket, 1)
    for step, metric in [(800, 3.0), (900, 1.0), (1000, 2.0)]:
        first.save(step, metric)
    first.upload(1050)  # cut off before its commit
    second = Writer(bucket, 2)
    assert second.restored == 1000
    second.save(1100, 2.0)
    second.save(1200, math.nan)
    assert stored(bucket) == [900, 1100, 1200]


def test_a_file_stays_while_any_kept_commit_names_it(bucket):
    writer = Writer(bucket, 1)
    unchanged = writer.save(1).files
    for step in (2, 3, 4):
        writer.save(step, also=unchanged)
    assert stored(bucket) == [1, 3, 4]


def test_a_pinned_commit_is_never_pruned(bucket):
    number = Writer(bucket, 1).save(1).number
    second = Writer(bucket, 2)
    second.log.pin(number)
    second.save(2)
    third = Writer(bucket, 3)
    for step in (3, 4, 5):
        third.save(step)
    assert stored(bucket) == [1, 4, 5]


def test_a_stale_generation_can_neither_commit_nor_delete(bucket):
    stale = Writer(bucket, 1)
    stale.save(1)
    current = Writer(bucket, 2)
    current.save(2)
    with pytest.raises(Superseded):
        stale.save(99)
    stale.log.prune(stale.saves + 1)
    with pytest.raises(Superseded):
        Writer(bucket, 1)
    assert stored(bucket) == [1, 2] and Writer(bucket, 3).restored == 2


def test_a_commit_whose_reply_was_lost_counts_once(bucket):
    writer = Writer(bucket, 1)
    bucket.loses_reply = True
    with pytest.raises(BucketError):
        writer.save(1)
    writer.save(2)
    assert [m.commit and m.commit.step for m in checkpoints.since(bucket, 0, 0)] == [None, 1, 2]
    assert stored(bucket) == [1, 2]


def test_files_that_were_pruned_cannot_be_committed(bucket):
    writer = Writer(bucket, 1)
    uncommitted = writer.upload(1)
    committed = writer.save(2).files
    assert not writer.log.still_stored(uncommitted) and writer.log.still_stored(committed)


@pytest.mark.parametrize(
    ("claim", "step"),
    [
        ({}, 30),
        ({"suspect": 4}, 20),
        ({"damaged": [4]}, 20),
        ({"damaged": [4], "suspect": 3}, 10),
        ({"damaged": [2, 3], "suspect": 4}, 30),  # with nothing before it, it is tried again
        ({"damaged": [2, 3, 4]}, None),
        ({"wanted": 2}, 10),
        ({"wanted": 2, "damaged": [2]}, 30),
    ],
)
def test_the_commit_that_is_restored(bucket, claim, step):
    writer = Writer(bucket, 1)
    assert [writer.save(step, metric=step).number for step in (10, 20, 30)] == [2, 3, 4]
    assert Writer(bucket, 2, **claim).restored == step


def test_a_missing_manifest_of_an_earlier_commit_does_not_hide_the_newest(bucket):
    first = Writer(bucket, 1)
    earlier = first.save(10)
    first.save(20)
    bucket.delete([layout.manifest(0, earlier.number)])
    later = Writer(bucket, 2)
    assert later.restored == 20
    assert [commit.step for commit in later.save(30).kept] == [20, 30]


def test_with_every_commits_manifest_missing_it_starts_again_only_if_told_to(bucket):
    only = Writer(bucket, 1).save(10)
    Writer(bucket, 2)
    bucket.delete([layout.manifest(0, only.number)])
    assert Writer(bucket, 3).log.all_damaged
    afresh = Writer(bucket, 4, wanted=0)
    assert not afresh.log.all_damaged and [commit.step for commit in afresh.save(5).kept] == [5]


def test_a_commit_that_was_skipped_does_not_displace_the_one_that_worked(bucket):
    first = Writer(bucket, 1)
    first.save(10)
    suspect = first.save(20).number
    newest = Writer(bucket, 2, suspect=suspect).save(15).number
    assert Writer(bucket, 3, damaged=[newest]).restored == 10


@pytest.mark.parametrize("claims_after", [0, 1])
def test_a_damaged_manifest_falls_back_to_the_commit_before(bucket, claims_after):
    first = Writer(bucket, 1)
    first.save(10)
    newest = first.save(20)
    for _ in range(claims_after):
        Writer(bucket, 2)
    bucket.put(layout.manifest(0, newest.number), b'{"format": 1, "type": "Mani')

    later = Writer(bucket, 3)
    assert later.restored == 10
    later.save(15)
    assert [m.commit.step for m in checkpoints.since(bucket, 0, 0) if m.commit] == [10, 15]
