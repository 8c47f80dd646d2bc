"""Move a paused experiment to another back end or storage, and resume it there.

The experiment is copied, then one transaction switches the ledger to the copy, and only then is the
original deleted. So an interrupted move leaves it whole on one side, and can be repeated.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from elastictrain.api import (
    bucket_check,
    changes,
    code_archive,
    copies,
    data_upload,
    fencing,
    planning,
    resume,
    stop,
    storage,
    submit,
)
from elastictrain.api.changes import Amendment
from elastictrain.api.workspace import Workspace
from elastictrain.common.errors import BadInput, Failure
from elastictrain.nodes import bundle, image_choice
from elastictrain.nodes.quote import Quote
from elastictrain.records import Experiment, History, Snapshot, State, UserRequest, Version
from elastictrain.report import plan as report
from elastictrain.report import text
from elastictrain.spec import Spec, loading
from elastictrain.spec.models import with_resources
from elastictrain.storage import copy, layout
from elastictrain.storage.bucket import BucketError
from elastictrain.storage.datasets.store import UploadedDatasets
from elastictrain.supervisor import ownership, spawn
from elastictrain.version import VERSION
from provisioners import backend
from provisioners.storage import is_store, s3_profile
from provisioners.types import Gpus


@dataclass(frozen=True)
class MovePlan:
    quote: Quote
    rows: report.Rows
    notes: tuple[str, ...]
    costs_money: bool


def move(
    workspace: Workspace,
    identity: str,
    cloud: str,
    overrides: Sequence[str] = (),
    update: bool = False,
    checkpoint: str | None = None,
    approve: Callable[[MovePlan], None] | None = None,
    approve_price: changes.Approve | None = None,
) -> Experiment:
    """Resume on `cloud`. Every check, and `approve`, comes before the first change.

    If the experiment is there already, this is a plain resume, which calls `approve_price`.
    """
    with resume.locked(workspace, identity) as experiment:
        resume.check_resumable(workspace, experiment)
        spec = before = changes.stored_spec(workspace, experiment)
        target = loading.one_cloud(cloud)
        if target != experiment.cloud:
            spec = _portable(before, workspace.ledger.history(experiment.id), target)
        spec = loading.amend(with_resources(spec, cloud=(target,)), overrides)
        if spec.resources.cloud != (target,):
            raise BadInput("--cloud and --set resources.cloud differ. Leave out the second.")
        if target != experiment.cloud or spec.storage != before.storage:
            if not experiment.ended:
                pause = f"etrain pause {experiment.id}"
                raise Failure(f"{experiment.id} is {experiment.state}. First: {pause}")
            change = changes.compare(experiment, before, spec, moving=True)
            return _move(workspace, experiment, change, overrides, update, checkpoint, approve)
    return resume.resume(workspace, identity, overrides, update, checkpoint, approve_price)


def _portable(spec: Spec, history: History, cloud: str) -> Spec:
    """Return `spec` without the settings that mean something only where it ran."""
    spec = with_resources(spec, regions=())
    if spec.resources.instance_type and history.nodes:
        offer = history.nodes[-1].offer
        spec = with_resources(spec, instance_type=None, gpus=(Gpus(offer.gpu_count, offer.gpu),))
    made_by_setup = spec.setup and history.traits.billed  # a rented node starts without it
    if (spec.python or "").startswith(("/", "~")) and not (made_by_setup or spec.container):
        spec = spec.model_copy(update={"python": None})
    prefix = backend(cloud).url_prefix
    if not (is_store(spec.storage) or (prefix and (spec.storage or "").startswith(prefix))):
        spec = spec.model_copy(update={"storage": None})
    return spec


def _move(
    workspace: Workspace,
    experiment: Experiment,
    change: Amendment,
    overrides: Sequence[str],
    update: bool,
    checkpoint: str | None,
    approve: Callable[[MovePlan], None] | None,
) -> Experiment:
    last = experiment.version
    if not update and last.agent != VERSION:
        raise BadInput(
            f"{experiment.id} runs the agent of etrain {last.agent}, and a move needs this "
            "version's. Nothing was changed. Add --update, which ships it with the workdir."
        )
    resume.check_options(experiment, change, update, checkpoint)
    ownership.check_owner(workspace.bucket(experiment), experiment, workspace.ledger.id)
    lost, restore = bucket_check.check(workspace, experiment, overrides, update, checkpoint)
    if not update:
        bucket_check.check_scripts(workspace, experiment, change, overrides)
    planning.check_rentable(quote := planning.quote(workspace, change.after))
    spec, provisioner = quote.spec, quote.provisioner
    if update:
        data = data_upload.measure(workspace, spec, provisioner, dry_run=False)
        code = code_archive.pack(workspace, spec)
        setup_key = code.setup_key
    else:
        size = sum(dataset.size or 0 for dataset in last.data)
        data_upload.check_disk_space(workspace, spec, provisioner, size)
        setup_key = image_choice.amended_setup_key(last.setup_key, change.before, spec)
    image = image_choice.choose_image(spec, provisioner, quote.offer, setup_key)
    if approve:
        approve(_plan(workspace, experiment, change, quote, image, update))

    if not experiment.inactive:
        workspace.listener.info("Releasing the held nodes.")
        experiment = stop.stop(workspace, experiment.id, State.PAUSED).experiment
    spawn.stop(workspace.home, experiment.id)  # it may be writing its last snapshot
    bucket = storage.prepare(workspace, provisioner, quote.offer.region, spec.storage)
    moved = replace(experiment, cloud=quote.offer.cloud, account=quote.account)
    moved = replace(moved, bucket=bucket, profile=s3_profile(workspace.config))
    _copy(workspace, experiment, moved, with_data=not update)
    if update:
        version = submit.upload(workspace, moved, code, data)
        workspace.bucket(moved).put(layout.AGENT, bundle.agent_archive())
    else:
        for url in last.reads:
            provisioner.grant_read(url)
        version = replace(last, number=len(experiment.versions) + 1, time=time.time())
    versions = (*experiment.versions, replace(version, setup_key=setup_key, image=image))
    _finish_copy(workspace, replace(moved, spec=submit.stored(spec), versions=versions))

    note = f"Moved from {experiment.cloud} to {moved.cloud}, with storage in {moved.bucket.url}"
    request = UserRequest(
        moved.id, State.RUNNING, submit.stored(spec), versions, restore, note=note
    )
    return resume.start(workspace, moved, replace(change, after=spec), request, lost)


def _plan(
    workspace: Workspace,
    experiment: Experiment,
    change: Amendment,
    quote: Quote,
    image: tuple[str, ...],
    update: bool,
) -> MovePlan:
    spec, price = quote.spec, 0.0
    if spec.storage and spec.storage == change.before.storage:
        transfer = f"none: it stays in {spec.storage}"
    else:
        with workspace.listener.activity("Measuring what is stored"):
            size = sum(workspace.bucket(experiment).sizes("").values())
        size += 0 if update else sum(size for _, size in _uploads(experiment.version))
        price = report.download_price(experiment.bucket, size)
        transfer = report.transfer(experiment.bucket, size, price)
    spent = workspace.ledger.history(experiment.id).cost(time.time())
    inputs = {
        "Transfer": transfer,
        "Spent": f"{text.dollars(spent)}, which counts against the budget" if spent else None,
    }
    notes = report.notes(quote, ()) + report.move_notes(change.before, spec)
    return MovePlan(
        quote, report.rows(quote, inputs, image, False), notes, quote.billed or price > 0
    )


def _uploads(version: Version) -> list[tuple[str, int]]:
    """The digest and size of each data set that was uploaded from the laptop."""
    return [(data.source, data.size or 0) for data in version.data if data.kind == "upload"]


def _copy(workspace: Workspace, old: Experiment, new: Experiment, with_data: bool) -> None:
    """Make `new`'s storage hold what `old`'s does, except for the snapshot."""
    source, target = workspace.bucket(old), workspace.bucket(new)
    if copies.is_same_place(target, source):
        return
    _check_target(workspace, old, new)
    history = workspace.ledger.history(old.id)
    fencing.fence_off(source, history, time.time())
    sizes = source.sizes("")
    sizes.pop(layout.EXPERIMENT, None)
    fences = fencing.needed_manifests(sizes, history, time.time())  # overwritten, never deleted
    uploads = _uploads(old.version) if with_data else []
    total = sum(sizes.values()) + sum(size for _, size in uploads)
    try:
        if not copies.is_current(workspace, new):
            copies.record(workspace, new)
            # From an earlier move, and outdated.
            target.delete([key for key in target.sizes("") if key not in fences])
        copies.record(workspace, new, is_current=True)
        copies.record(workspace, old)
        with workspace.listener.transfer(f"Copying to {new.bucket.url}", total) as advance:
            there = {key: size for key, size in target.sizes("").items() if key not in fences}
            copy.copy(source, target, sizes, there, advance)
            copy.check_arrived(target, sizes, target.sizes(""))
            for digest, _ in uploads:
                datasets = UploadedDatasets(target)
                datasets.copy_from(UploadedDatasets(source), digest, time.time(), advance)
    except (BucketError, OSError) as error:
        raise Failure(
            f"{error}\n{old.id} is unchanged on {old.cloud}, and nothing was rented. "
            "Repeat the command to go on with the copy."
        ) from None


def _check_target(workspace: Workspace, old: Experiment, new: Experiment) -> None:
    """Raise `Failure` if emptying the new place, or later the old one, could delete the run."""
    source, target = workspace.bucket(old), workspace.bucket(new)
    if copies.is_inside(target, source):
        raise BadInput(
            f"{new.bucket.url} is inside {source.url}, which a move deletes. Nothing was changed. "
            f"Set `storage` to a place outside it, or to {old.bucket.url} to copy nothing."
        )
    if not (other := target.read(layout.EXPERIMENT, Snapshot)):
        return
    if other.history.experiment.resumed_at > old.resumed_at:
        raise Failure(
            f"{target.url} has a later state of {old.id}, from another install of etrain. "
            "Nothing was changed. To go on from that: etrain gc --adopt"
        )
    if not copies.is_recorded(workspace, new):  # a backup, or the original through a cached mount
        raise Failure(
            f"{target.url} has {old.id} already, and no move from here put it there. Nothing was "
            "changed. Choose another place with --set storage=…, or, if that folder is only a "
            "copy, rename or delete it and repeat the command."
        )


def _finish_copy(workspace: Workspace, moved: Experiment) -> None:
    """Drop the package versions of the old machines, and write the snapshot for the new place."""
    bucket = workspace.bucket(moved)
    packages = layout.packages(moved.version.setup_key)
    bucket.delete([packages, f"{packages}.claim"])
    snapshot = workspace.ledger.snapshot(moved.id, time.time())
    history = replace(snapshot.history, experiment=moved)
    bucket.write(layout.EXPERIMENT, replace(snapshot, history=history))
