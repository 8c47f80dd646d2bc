"""Keep track of the storage that a move copies from and to, and delete the copy that is not in use.

Both places are recorded before the first byte is copied, so an interrupted move leaves no copy
that etrain has forgotten.
"""

import hashlib
import secrets
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from elastictrain.api import fencing
from elastictrain.api.workspace import Workspace
from elastictrain.common import atomic, serialization
from elastictrain.common.errors import Failure
from elastictrain.records import Experiment
from elastictrain.storage import layout
from elastictrain.storage.bucket import FORMAT, Bucket, local_folder
from elastictrain.storage.datasets.store import UploadedDatasets
from elastictrain.supervisor import ownership
from provisioners import types
from provisioners.errors import CloudError


@serialization.stored("Copy")
class Copy:
    bucket: types.Bucket
    profile: str | None
    as_of: float | None  # the experiment's `resumed_at` when all objects there were written


def _folder(workspace: Workspace, experiment: Experiment) -> Path:
    return workspace.home.experiment(experiment.id) / "copies"


def _file(workspace: Workspace, place: Experiment) -> Path:
    return _folder(workspace, place) / hashlib.sha256(repr(place.bucket).encode()).hexdigest()


def record(workspace: Workspace, place: Experiment, is_current: bool = False) -> None:
    """Record that `place.bucket` has a copy. `is_current`: it holds nothing that is outdated."""
    copy = Copy(place.bucket, place.profile, place.resumed_at if is_current else None)
    atomic.write(_file(workspace, place), serialization.dumps(copy, FORMAT))


def is_recorded(workspace: Workspace, place: Experiment) -> bool:
    return _file(workspace, place).exists()


def is_current(workspace: Workspace, place: Experiment) -> bool:
    """Whether a move began to fill `place.bucket`, and the experiment has not run since."""
    file = _file(workspace, place)
    return file.exists() and _read(file).as_of == place.resumed_at


def _read(file: Path) -> Copy:
    return serialization.loads(file.read_bytes(), FORMAT, Copy)


def is_same_place(one: Bucket, other: Bucket) -> bool:
    """Whether `other` sees what is written to `one`. One folder can have several URLs."""
    with _probe(one) as key:
        return other.get(key) is not None


def is_inside(inner: Bucket, outer: Bucket) -> bool:
    with _probe(inner) as key:
        return any(name.endswith(key) for name in outer.sizes(""))


@contextmanager
def _probe(bucket: Bucket) -> Iterator[str]:
    key = f"probe-{secrets.token_hex(8)}"  # a new name, which no NFS client has cached as absent
    bucket.put(key, b"probe")
    try:
        yield key
    finally:
        bucket.delete([key])


def delete_others(
    workspace: Workspace, experiment: Experiment, for_good: bool = False
) -> list[str]:
    """Delete every recorded copy but the one in use. Returns a message for each that remains.

    Unless it is `for_good`, what stops earlier nodes and supervisors from writing there is kept.
    """
    remaining = []
    for file in _folder(workspace, experiment).glob("[!.]*"):
        copy = _read(file)
        other = replace(experiment, bucket=copy.bucket, profile=copy.profile)
        try:
            done = True
            if other.bucket != experiment.bucket:
                with workspace.listener.activity(f"Deleting the copy in {copy.bucket.url}"):
                    done = _delete_other(workspace, experiment, other, for_good)
            if done:
                file.unlink(missing_ok=True)
        except (Failure, CloudError, OSError) as error:
            remaining.append(f"The copy in {other.address().url} was not deleted. {error}")
    return remaining


def _delete_other(
    workspace: Workspace, experiment: Experiment, other: Experiment, for_good: bool
) -> bool:
    """Returns False if manifests were kept, which a later call must delete."""
    bucket = workspace.bucket(other)
    ownership.check_owner(bucket, other, workspace.ledger.id)
    if is_same_place(workspace.bucket(experiment), bucket):
        return True
    bucket.delete([layout.EXPERIMENT])  # first, so that a part is never adopted
    keys = set() if for_good else set(bucket.sizes(""))
    fences = fencing.needed_manifests(keys, workspace.ledger.history(other.id), time.time())
    # Without owner.json, the install that it was adopted from would supervise it again.
    delete(workspace, other, keep=fences | (keys & {layout.OWNER}))
    return not fences


def delete(workspace: Workspace, place: Experiment, keep: Collection[str] = ()) -> None:
    """Delete the experiment from `place.bucket`, except `keep` and data sets that others use."""
    bucket = workspace.bucket(place)
    bucket.delete([key for key in bucket.sizes("") if key != layout.EXPERIMENT and key not in keep])
    bucket.delete([layout.EXPERIMENT])
    UploadedDatasets(bucket).release(time.time())
    if not keep and (folder := local_folder(bucket.url)):
        shutil.rmtree(folder, ignore_errors=True)
