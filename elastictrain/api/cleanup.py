"""Find and remove cloud resources that are still billed, and delete ended experiments."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import provisioners
from elastictrain.api import copies
from elastictrain.api.clouds import ask_each, search_errors
from elastictrain.api.workspace import Workspace
from elastictrain.common.errors import Failure
from elastictrain.records import Experiment, SupervisedBy
from elastictrain.report.accounts import BilledResource, ResourceStatus
from elastictrain.supervisor import ownership, spawn
from provisioners import capabilities
from provisioners.errors import CloudError, PartlyListed
from provisioners.types import Resource, Tags


@dataclass(frozen=True)
class Inventory:
    resources: list[BilledResource]
    reached: list[str]  # the clouds that were listed, if only in part
    complete: list[str]  # those that were listed in full
    errors: list[str]


def find_resources(workspace: Workspace) -> Inventory:
    """List what has etrain's tags and is billed, in every region of every cloud."""
    full, errors = _list_clouds(workspace)
    listed = full | {c: list(e.found) for c, e in errors.items() if isinstance(e, PartlyListed)}
    # Read after the listing: a node is in the ledger before it is in the cloud.
    experiments = {experiment.id: experiment for experiment in workspace.all()}
    active = [workspace.ledger.history(e.id) for e in experiments.values() if not e.inactive]
    in_use = {node.id for h in active for node in (*h.nodes, *h.controllers) if not node.ended_at}

    def status(tags: Tags) -> ResourceStatus:
        if not (experiment := experiments.get(tags.experiment)):
            return "orphan" if tags.ledger == workspace.ledger.id else "other ledger"
        if experiment.owner == SupervisedBy.OTHER_INSTALL:
            return "other ledger"
        # A controller may have rented nodes that this ledger does not have yet.
        if tags.node in in_use or experiment.owner == SupervisedBy.CONTROLLER:
            return "in use"
        return "other ledger" if _adopted_elsewhere(workspace, experiment) else "orphan"

    resources = [BilledResource(c, r, status(r.tags)) for c in listed for r in listed[c]]
    used_clouds = {experiment.cloud for experiment in experiments.values()}
    return Inventory(resources, [*listed], [*full], search_errors(workspace, errors, used_clouds))


def _list_clouds(workspace: Workspace) -> tuple[dict[str, list[Resource]], dict[str, Exception]]:
    """A broken plug-in is an error only if an experiment has used it."""
    clouds, broken = workspace.provisioners_with(), {}
    places = defaultdict[str, set[tuple[str, str, str]]](set)
    for experiment in workspace.ledger.experiments():
        if (cloud := experiment.cloud) not in clouds:
            broken[cloud] = CloudError("Its back end is broken or not installed.")
        elif not clouds[cloud].supports(capabilities.Inventory):
            nodes = workspace.ledger.history(experiment.id).nodes_on_its_cloud
            places[cloud] |= {(n.offer.region, experiment.ledger, experiment.id) for n in nodes}
    for cloud in provisioners.names():
        if cloud not in clouds | broken:
            workspace.listener.info(f"{cloud} was not searched: its back end cannot be loaded.")
    title = "Searching every region"
    found, errors = ask_each(workspace, title, clouds, lambda p: p.resources(places[p.name]))
    return found, errors | broken


def remove_resources(workspace: Workspace, resources: Iterable[BilledResource]) -> None:
    for billed in resources:
        workspace.provisioner(billed.cloud).remove(billed.resource)


def find_deletable(workspace: Workspace, identity: str) -> tuple[Experiment, int | None]:
    """Return the experiment and the bytes that it stores: None if another install adopted it.

    Raises `Failure` if it is active, or the credentials are for another account.
    """
    experiment = workspace.find(identity)
    if not experiment.inactive:
        raise Failure(
            f"{experiment.id} is {experiment.state}. First: etrain cancel {experiment.id}"
        )
    ownership.check_account(workspace.provisioner(experiment.cloud), experiment)
    if _adopted_elsewhere(workspace, experiment):
        return experiment, None
    return experiment, sum(workspace.bucket(experiment).sizes("").values())


def delete(workspace: Workspace, experiment: Experiment) -> None:
    """Delete an inactive experiment of this install from the bucket and the ledger."""
    bucket = workspace.bucket(experiment)
    ownership.check_owner(bucket, experiment, workspace.ledger.id)
    if not workspace.ledger.experiment(experiment.id).inactive:
        raise Failure(f"{experiment.id} was resumed meanwhile. Nothing was deleted.")
    spawn.stop(workspace.home, experiment.id)  # it may be writing its last record
    for message in copies.delete_others(workspace, experiment, for_good=True):
        workspace.listener.warning(f"{message}\nDelete it yourself.")
    copies.delete(workspace, experiment)
    shutil.rmtree(workspace.home.experiment(experiment.id))
    workspace.ledger.remove(experiment)


def _adopted_elsewhere(workspace: Workspace, experiment: Experiment) -> bool:
    """Ask the bucket: the ledger does not learn of an adoption while no supervisor runs."""
    try:
        ownership.check_owner(workspace.bucket(experiment), experiment, workspace.ledger.id)
    except ownership.AdoptedElsewhere:
        return True
    return False
