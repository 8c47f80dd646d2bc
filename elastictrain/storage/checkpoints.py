"""Commit checkpoints to a trial's log of numbered manifests, each created only if absent.

A generation first writes a claim, a manifest without a commit, under the next number. That fences
off earlier generations: their next write finds its number taken, and raises `Superseded`.
"""

import math
import os
import secrets
import stat
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import ClassVar, TypeVar

from elastictrain.common.protocol import Saved, SavePolicy
from elastictrain.common.serialization import FormatError, NewerFormat, stored
from elastictrain.storage import layout
from elastictrain.storage.bucket import Bucket, BucketError

Scored = TypeVar("Scored", "Commit", Saved)


class Superseded(Exception):
    """A later generation owns the trial's checkpoints."""


@stored("StoredFile")
class StoredFile:
    name: str
    size: int
    sha256: str
    mtime_ns: int
    key: str
    mode: int | None = None
    ctime_ns: int = 0
    same_as: str | None = None  # the file that this is a hard link to
    optional: bool = False  # a log, or part of an older checkpoint: not needed to resume
    from_setup: bool = False  # written by `setup`, and not by the script

    @classmethod
    def of(
        cls, name: str, status: os.stat_result, sha256: str, key: str, same_as: str | None
    ) -> "StoredFile":
        size, mode = status.st_size, stat.S_IMODE(status.st_mode)
        return cls(name, size, sha256, status.st_mtime_ns, key, mode, status.st_ctime_ns, same_as)


@stored("Entry")
class FolderOrLink:
    name: str
    mtime_ns: int
    ctime_ns: int
    mode: int | None = None  # of a folder
    target: str | None = None  # of a link
    absolute: bool = False  # the link used an absolute path to a target in the folder


@stored("Commit")
class Commit:
    """One committed checkpoint. Its files are in the manifest of the same number."""

    number: int
    depth: int  # how many commits led up to it; measures progress if steps are unknown
    step: int | None = None
    metric: float | None = None
    pinned: bool = False  # never pruned, because a script failed to resume from it
    lowest_step: int | None = None  # a script that resumes from here prints no lower step
    replaces: int | None = None  # the commit that this one amends with a late file


@stored("Pending")
class PendingResults:
    """Result files that were written before a commit, but not yet uploaded when it was made."""

    generation: int
    number: int  # they have arrived once `ResultsUploaded` reaches this number
    names: tuple[str, ...]


@stored("Manifest")
class Manifest:
    FORMAT: ClassVar[int] = 2  # a reader of format 1 would drop `entries`

    number: int
    generation: int
    nonce: str
    time: float
    kept: tuple[Commit, ...]  # the commits whose files are stored; resume from the last
    commit: Commit | None = None  # None: a claim, or a correction of `kept`
    files: tuple[StoredFile, ...] = ()
    path: str | None = None  # the folder of a checkpoint that the library wrote
    entries: tuple[FolderOrLink, ...] = ()
    pending: PendingResults | None = None


def read(bucket: Bucket, trial: int, number: int) -> Manifest:
    manifest = bucket.read(layout.manifest(trial, number), Manifest)
    if manifest is None:
        raise FormatError(f"Manifest {number} is missing from {bucket.url}.")
    return manifest


def _read_or_empty(bucket: Bucket, trial: int, number: int) -> Manifest | None:
    """Read a manifest. A damaged one reads as empty: it keeps its number, and commits nothing."""
    try:
        return bucket.read(layout.manifest(trial, number), Manifest)
    except NewerFormat:
        raise
    except FormatError:
        return Manifest(number, 0, "", 0.0, ())


def since(bucket: Bucket, trial: int, number: int) -> list[Manifest]:
    found = []
    while manifest := _read_or_empty(bucket, trial, number := number + 1):
        found.append(manifest)
    return found


def head(bucket: Bucket, trial: int) -> Manifest | None:
    """The last readable manifest, if any, renumbered to the highest number in use."""
    keys = bucket.sizes(layout.manifests(trial))
    count = max((int(PurePosixPath(key).stem) for key in keys), default=0)
    for number in range(count, 0, -1):
        if (manifest := _read_or_empty(bucket, trial, number)) and (manifest.nonce or number == 1):
            return replace(manifest, number=count)
    return None


def best(saves: Sequence[Scored], goal: str) -> Scored | None:
    """The earliest of those with the best metric."""
    sign = 1 if goal == "min" else -1
    scored = [save for save in saves if save.metric is not None and not math.isnan(save.metric)]
    return min(scored, key=lambda save: sign * (save.metric or 0.0), default=None)


def to_keep(commits: Sequence[Commit], policy: SavePolicy) -> tuple[Commit, ...]:
    wanted = (*commits[-policy.keep :], best(commits, policy.goal))
    return tuple(commit for commit in commits if commit.pinned or commit in wanted)


class ManifestLog:
    """Writes a trial's manifests. Node 0 has one for each generation."""

    def __init__(self, bucket: Bucket, trial: int, generation: int, policy: SavePolicy) -> None:
        self._bucket, self._trial, self._generation = bucket, trial, generation
        self._policy = policy
        self._nonce = secrets.token_hex(8)
        self._number = 0
        self._kept: tuple[Commit, ...] = ()
        self._pinned: set[int] = set()
        self._labels: dict[int, tuple[int | None, float | None]] = {}
        self._amended: dict[int, int] = {}
        self.steps_rise = True  # False clears every commit's `lowest_step`
        self._skipped: int | None = None
        self._pruned_below = ""
        self._pruned_early = "", ""  # a range of `layout.early_save`
        self._unconfirmed: Manifest | None = None
        self._manifests: dict[int, Manifest] = {}
        self.base: Manifest | None = None  # the commit last restored or made
        self.all_damaged = False  # there are commits, and none can be restored

    def claim(
        self,
        now: float,
        damaged: Collection[int] = (),
        suspect: int | None = None,
        wanted: int | None = None,
    ) -> None:
        """Fence off earlier generations, and set `base` to the commit to restore.

        That is `wanted` (0: none), else the newest that is not `suspect`, else `suspect`. A commit
        in `damaged` is never chosen. Raises `Superseded` if a later generation has claimed.
        """
        while True:
            last = head(self._bucket, self._trial)
            if last and last.generation > self._generation:
                raise Superseded
            self._number = last.number + 1 if last else 1
            # Damaged commits stay listed until the next commit, so that they can be repaired.
            kept = last.kept if last else ()
            claim = Manifest(self._number, self._generation, self._nonce, now, kept)
            if self._bucket.create(layout.manifest(self._trial, claim.number), claim):
                break
        usable = (c for c in kept if c.number not in damaged)
        self._kept = tuple(c for c in usable if self._manifest(c.number).commit)
        if wanted == 0:
            return
        self.all_damaged = bool(kept) and not self._kept
        choices = [c for c in self._kept if c.number == wanted]
        if choices := choices or [c for c in self._kept if c.number != suspect] or list(self._kept):
            self.base = replace(self._manifest(choices[-1].number), commit=choices[-1])
            self._skipped = suspect if suspect != self.base.number else None

    def take_over(self, damaged: Collection[int] = (), suspect: int | None = None) -> None:
        """Continue this generation's manifests from another node, with `base` as the last commit.

        Raises `Superseded` if a later generation has claimed.
        """
        last = head(self._bucket, self._trial)
        if last and last.generation > self._generation:
            raise Superseded
        self._number, self._skipped = last.number if last else 0, suspect
        usable = (c for c in (last.kept if last else ()) if c.number not in damaged)
        self._kept = tuple(c for c in usable if self._manifest(c.number).commit)
        self.base = self._manifest(self._kept[-1].number) if self._kept else None

    @property
    def kept(self) -> tuple[Commit, ...]:
        return self._kept

    def pin(self, number: int) -> None:
        """Never prune this commit, from the next manifest on. Thread-safe."""
        self._pinned.add(number)

    def relabel(self, number: int, step: int | None, metric: float | None) -> None:
        """Correct a commit's step and metric, from the next manifest on."""
        self._labels[number] = step, metric

    def publish(self, now: float) -> None:
        """Write a manifest that commits nothing, if there are new pins or labels."""
        if self._unconfirmed:
            self._create(self._unconfirmed)
        if (kept := self._corrected()) != self._kept:
            self._create(Manifest(self._number + 1, self._generation, self._nonce, now, kept))

    def _corrected(self) -> tuple[Commit, ...]:
        def correct(commit: Commit) -> Commit:
            step, metric = self._labels.get(commit.number, (commit.step, commit.metric))
            pinned = commit.pinned or commit.number in self._pinned
            lowest = commit.lowest_step if self.steps_rise else None
            return replace(commit, step=step, metric=metric, pinned=pinned, lowest_step=lowest)

        return tuple(map(correct, self._kept))

    def still_stored(self, files: Sequence[StoredFile]) -> bool:
        """Whether these uploaded `files` are certain not to have been pruned."""
        named = self._named_keys()
        prunable = (f.key for f in files if not f.key.startswith(layout.START_FILES))
        return all(key in named or not self._is_pruned(key) for key in prunable)

    def _is_pruned(self, key: str) -> bool:
        first, end = self._pruned_early
        return key < self._pruned_below or first <= key < end

    def _named_keys(self) -> set[str]:
        keys = {file.key for commit in self._kept for file in self._manifest(commit.number).files}
        return keys | {layout.second_copy(key) for key in keys}

    def commit(
        self,
        files: Sequence[StoredFile],
        now: float,
        step: int | None = None,
        metric: float | None = None,
        path: str | None = None,
        entries: Sequence[FolderOrLink] = (),
        lowest_step: int | None = None,
        pending: PendingResults | None = None,
    ) -> Manifest:
        """Commit `files`, which must all be in the bucket, as the newest checkpoint."""
        if self._unconfirmed:
            self._create(self._unconfirmed)  # it may hold the next number already
        depth = self.base.commit.depth + 1 if self.base and self.base.commit else 1
        commit = Commit(self._number + 1, depth, step, metric, lowest_step=lowest_step)
        # The skipped commit goes first, or the next fallback would be to one known to crash.
        earlier = sorted(self._corrected(), key=lambda c: c.number != self._skipped)
        kept = to_keep([*earlier, commit], self._policy)
        header = commit.number, self._generation, self._nonce, now
        self._create(made := Manifest(*header, kept, commit, (*files,), path, (*entries,), pending))
        return made

    @property
    def can_amend(self) -> bool:
        """Whether `base` is the newest commit, and not pinned: a warning names a pinned number."""
        last = self._corrected()[-1:]
        return any(self.base and c.number == self.base.number and not c.pinned for c in last)

    def amend(self, files: Sequence[StoredFile], now: float) -> Manifest:
        """Commit `files` in place of `base`, with its step, metric and links."""
        if self._unconfirmed:
            self._create(self._unconfirmed)
        assert self.base
        *earlier, last = self._corrected()
        commit = replace(last, number=self._number + 1, replaces=last.number)
        header = commit.number, self._generation, self._nonce, now
        rest = self.base.path, self.base.entries, self.base.pending
        self._create(made := Manifest(*header, (*earlier, commit), commit, (*files,), *rest))
        return made

    def latest_of(self, number: int) -> int:
        """The number that a commit has after its amendments."""
        while number in self._amended:
            number = self._amended[number]
        return number

    def prune(self, save: int) -> None:
        """Delete the files of saves before `save` that no kept commit refers to."""
        owner = self._trial, self._generation
        self._pruned_below = layout.save(*owner, save)
        if self.base and self.base.path and self.base.commit and (step := self.base.commit.step):
            self._pruned_early = layout.early_save(*owner, 0), layout.early_save(*owner, step)
        with suppress(BucketError):  # the next commit finds them again
            named = self._named_keys()
            keys = self._bucket.sizes(layout.files(self._trial))
            self._bucket.delete([key for key in keys if self._is_pruned(key) and key not in named])

    def _create(self, manifest: Manifest) -> None:
        self._unconfirmed = manifest
        if not self._bucket.create(layout.manifest(self._trial, manifest.number), manifest):
            raise Superseded
        self._unconfirmed = None
        self._number, self._kept = manifest.number, manifest.kept
        self.base = manifest if manifest.commit else self.base
        if manifest.commit and manifest.commit.replaces:
            self._amended[manifest.commit.replaces] = manifest.number
        known = self._manifests | {manifest.number: manifest}
        self._manifests = {c.number: known[c.number] for c in self._kept if c.number in known}

    def _manifest(self, number: int) -> Manifest:
        """One that is missing, as after a lifecycle rule, commits nothing, like a damaged one."""
        if number not in self._manifests:
            found = _read_or_empty(self._bucket, self._trial, number)
            self._manifests[number] = found or Manifest(number, 0, "", 0.0, ())
        return self._manifests[number]
