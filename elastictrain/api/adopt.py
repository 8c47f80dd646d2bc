"""Find experiments that another install launched in the same account, and take them over."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from elastictrain.api.storage import locate
from elastictrain.api.workspace import Workspace
from elastictrain.common.serialization import FormatError
from elastictrain.nodes.buckets import open_here
from elastictrain.records import Experiment, Snapshot, SupervisedBy
from elastictrain.records.experiment import bucket_address
from elastictrain.storage import layout
from elastictrain.storage.folders.bucket import NoFolder
from elastictrain.supervisor import ingest, ledger_sync, node_state, ownership
from provisioners.storage import NO_REGION, inspect_data, is_store, s3_profile
from provisioners.types import Bucket


def find_adoptable(
    workspace: Workspace, clouds: Iterable[str], storage: str | None
) -> list[tuple[Bucket, Snapshot]]:
    """Search etrain's buckets in `clouds`, and `storage`. Changes nothing.

    An interrupted move leaves an experiment in two places. Only the later state is returned.
    """
    ours = [e for e in workspace.ledger.experiments() if e.owner != SupervisedBy.OTHER_INSTALL]
    known = {experiment.id: experiment for experiment in ours}
    with workspace.listener.activity("Searching the buckets"):
        places = {place for cloud in clouds for place in workspace.provisioner(cloud).buckets()}
        if storage and storage.startswith(("s3://", "gs://")):
            places.add(inspect_data(storage, s3_profile(workspace.config)))
        elif storage and (is_store(storage) or storage.startswith("ssh://")):
            places.add(Bucket(storage.rstrip("/"), NO_REGION))
        elif storage:
            places.add(Bucket(Path(storage).expanduser().resolve().as_uri(), NO_REGION))
        places = {locate(workspace, place) for place in places}
        found = [(place, one) for place in places for one in _snapshots(workspace, place, known)]
    found.sort(key=lambda pair: (pair[1].history.experiment.resumed_at, pair[1].time))
    return list({one.history.experiment.id: (place, one) for place, one in found}.values())


def _snapshots(
    workspace: Workspace, place: Bucket, known: Mapping[str, Experiment]
) -> Iterator[Snapshot]:
    """Those of unknown experiments, and of `known` ones that another install has taken over.

    The ledger does not learn of that while the experiment is inactive here.
    """
    bucket = open_here(workspace.home, bucket_address(place, s3_profile(workspace.config)))
    try:
        folders = bucket.folders()
    except NoFolder:  # nothing was launched there yet
        return
    for folder in sorted(folders):
        if (ours := known.get(folder)) and not ours.inactive:
            continue
        try:
            is_taken = False
            if ours and ours.bucket.url == place.url:
                owner = bucket.read(f"{folder}/{layout.OWNER}", ownership.OwningLedger)
                if not (is_taken := owner is not None and owner.ledger != workspace.ledger.id):
                    continue
            snapshot = bucket.read(f"{folder}/{layout.EXPERIMENT}", Snapshot)
        except FormatError as error:
            workspace.listener.warning(str(error))
            continue
        if not (snapshot and snapshot.history.experiment.id == folder and folder.isalnum()):
            continue
        if not ours or is_taken or snapshot.history.experiment.resumed_at > ours.resumed_at:
            yield snapshot


def adopt(workspace: Workspace, place: Bucket, snapshot: Snapshot) -> Experiment:
    """Make this ledger the experiment's owner, copy its history, and start its supervisor."""
    ledger, history, profile = workspace.ledger, snapshot.history, s3_profile(workspace.config)
    place = replace(place, shared=history.experiment.bucket.shared)
    experiment = replace(
        history.experiment, bucket=place, profile=profile, supervisor_pid=None, problem=None
    )
    bucket = workspace.bucket(experiment)
    # First, so that a supervisor that still runs elsewhere exits.
    bucket.write(layout.OWNER, ownership.OwningLedger(ledger.id))
    results = ingest.ResultReader(bucket).read_all(history)
    has_controller = experiment.owner == SupervisedBy.THIS_CONTROLLER
    if has_controller and history.experiment.inactive:
        # It stays active here until the cloud confirms that its controller is gone.
        experiment = replace(experiment, held_until=snapshot.time)
    with ledger.transaction():
        ledger.add(replace(experiment, owner=SupervisedBy.CONTROLLER, synced_at=None))
        for controller in history.controllers:
            ledger.add(controller := replace(controller, adopted=True))
            if controller.billing and not has_controller:
                # It was starting, and accepts no orders from here. Its launch follows the snapshot.
                controller = ledger.change(controller, sent_at=controller.sent_at or time.time())
                node_state.mark_terminating(ledger, controller)
        ledger_sync.copy(ledger, snapshot, adopted=True)
        ledger_sync.store_results(ledger, results)
        if not (has_controller or any(vm.billing for vm in history.controllers)):
            ledger_sync.take_over(ledger, results)
    return workspace.find(experiment.id)
