"""When and why machines ended. A deleted instance leaves only its operations behind."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from provisioners import records
from provisioners.gcp.compute import PROMPTLY, Compute, calling
from provisioners.gcp.faults import Fault
from provisioners.gcp.gcloud import region_of
from provisioners.gcp.instances import timestamp
from provisioners.gcp.sdk import types
from provisioners.types import Machine, MachineState, Tags

DELETIONS = {
    "compute.instances.preempted": "preempted",
    "compute.instances.deferredDelete": "reached its expiry",
    "delete": "deleted",
}
STOPS = {
    "compute.instances.guestTerminate": "powered itself off",
    "compute.instances.hostError": "its host failed",
    "compute.instances.terminateOnHostMaintenance": "stopped for host maintenance",
    "stop": "stopped",
}


class Endings:
    """Keeps each machine's tags on disk, because operations do not carry them."""

    def __init__(self, compute: Compute, home: Path) -> None:
        self._compute = compute
        self._folder = home / "machines" / compute.project

    def remember(self, machine: Machine) -> None:
        if not self._path(machine).exists():
            records.write(self._path(machine), asdict(machine))

    def gone(self, region: str, ledger: str, experiment: str, listed: set[str]) -> list[Machine]:
        """Those known machines missing from a listing that the cloud says were deleted."""
        found = []
        for path in sorted((self._folder / ledger / experiment).glob("*.json")):
            if path.stem in listed or not (record := records.read(path)):
                continue
            converted = {"tags": Tags(**record["tags"]), "state": MachineState(record["state"])}
            machine = Machine(**record | converted)
            if region_of(machine.zone) == region and (ended := self.confirm(machine)):
                found.append(ended)
        return found

    def confirm(self, machine: Machine) -> Machine | None:
        if machine.state is MachineState.GONE:
            return machine
        events: list[tuple[float, str]] = []
        with suppress(Fault):  # the machine then stays missing, and the next listing asks again
            events = self._events(machine)
        if not any(kind in DELETIONS for _, kind in events):
            return None
        at, kind = min(events)
        reason = (DELETIONS | STOPS)[kind]
        ended = replace(machine, state=MachineState.GONE, address=None, reason=reason, ended_at=at)
        records.write(self._path(ended), asdict(ended))
        return ended

    def _events(self, machine: Machine) -> list[tuple[float, str]]:
        request = types.ListZoneOperationsRequest(
            project=self._compute.project,
            zone=machine.zone,
            filter=f'targetLink eq ".*/instances/{machine.id}"',
        )
        with calling():
            return [
                (timestamp(operation.end_time), operation.operation_type)
                for operation in self._compute.zone_operations.list(request, **PROMPTLY)
                if operation.operation_type in DELETIONS | STOPS
                and operation.end_time
                and not operation.error.errors
            ]

    def _path(self, machine: Machine) -> Path:
        return self._folder / machine.tags.ledger / machine.tags.experiment / f"{machine.id}.json"
