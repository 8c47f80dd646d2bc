"""The laptop's side of `supervisor: cloud`: start a controller, hand over, sync, and take back.

The controller owns the experiment as soon as this ledger says so, which is before it is told. It
keeps the experiment until the cloud confirms that the controller is gone.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from elastictrain.common.home import Home
from elastictrain.policy import controller, offers
from elastictrain.policy.actions import EndExperiment, Rent
from elastictrain.policy.inputs import PolicyInputs
from elastictrain.policy.repeated_failures import cannot_launch
from elastictrain.records import (
    History,
    KnownReason,
    Node,
    Snapshot,
    State,
    SupervisedBy,
    TerminationReason,
)
from elastictrain.spec import Spec
from elastictrain.storage import layout
from elastictrain.storage.bucket import BucketError
from elastictrain.supervisor import ingest, ledger_sync, node_state, user_requests
from elastictrain.supervisor.agent_monitor import AgentMonitor
from elastictrain.supervisor.apply import end_experiment
from elastictrain.supervisor.context import Context
from elastictrain.supervisor.loop import parse_spec, publish
from elastictrain.supervisor.node_launcher import NodeLauncher
from elastictrain.supervisor.node_reconciler import NodeReconciler
from elastictrain.supervisor.remote.messages import ControllerConfig
from provisioners.errors import NotOffered
from provisioners.types import Offer

RETRY_SECONDS = 3.0
SNAPSHOT_SECONDS = 10.0
RESULTS_SECONDS = 3.0
SYNC_TIMEOUT = 15.0  # after which commands show what the ledger has
STOP_TIMEOUT = 60.0  # for the controller to apply a pause or cancel
DISK_GB = 10  # as priced in the controller's offer


class Offers(NamedTuple):
    controllers: list[Offer]
    image_sources: Sequence[str]  # for a controller
    nodes: list[Offer]


class Handover:
    def __init__(self, context: Context, files: Callable[[], dict[str, str]], home: Home) -> None:
        """`files` are for the controller's home, and `home` is this machine's."""
        self._context, self._files, self._home = context, files, home
        self._monitor = AgentMonitor(context)
        self._launcher = NodeLauncher(context)
        self._reconciler = NodeReconciler(context, self._monitor, "supervisor")
        self._reader = ingest.ResultReader(context.bucket)
        self._offers: Offers | None = None
        self._admitted: set[str] = set()  # controllers that the nodes' firewall lets in
        self._published: set[str] = set()  # see `_has_published_request`
        self._snapshot: Snapshot | None = None
        self._caught_up = False
        self._connected_at = self._responsive_at = context.monotonic()

    def tick(self) -> bool:
        """Run one pass. False once this ledger owns the experiment again."""
        context, ledger = self._context, self._context.ledger
        context.calls.finish()
        with ledger.transaction():
            self._monitor.poll(ledger.nodes(context.experiment_id, "supervisor"))
            history = context.history()
            spec = parse_spec(history.experiment.spec)
            if history.experiment.owner == SupervisedBy.CONTROLLER_PENDING:
                self._start_controller(history, spec)
            elif history.experiment.owner == SupervisedBy.CONTROLLER:
                self._sync(history, history.controllers[-1])
            else:
                return False
        history = context.history()
        if self._has_published_request(history):
            self._launcher.reconcile(history.experiment, history.controllers, spec)
        self._reconciler.reconcile(history.experiment, history.controllers)
        if history.experiment.owner == SupervisedBy.CONTROLLER:
            self._send_config(history, history.controllers[-1], spec)
        return True

    def _has_published_request(self, history: History) -> bool:
        """Try to store a snapshot before a controller is launched, so that an adopter knows it."""
        context = self._context
        unsent = {vm.id for vm in history.controllers if vm.alive and vm.sent_at is None}
        if unsent <= self._published:
            return True
        snapshot = context.ledger.snapshot(context.experiment_id, context.now())
        write = partial(publish, context, snapshot)
        context.calls.start("publish", write, lambda _: self._published.update(unsent))
        return False

    def _start_controller(self, history: History, spec: Spec) -> None:
        """Take the next step: find offers, request a VM, open the firewall to it, hand over."""
        context, ledger, experiment = self._context, self._context.ledger, history.experiment
        vm = next((vm for vm in history.controllers if not vm.ended_at), None)
        status = self._monitor.statuses.get(vm.id) if vm else None
        ledger.refresh(experiment, problem=context.problem)
        if experiment.wanted != State.RUNNING:
            if vm:
                node_state.mark_terminating(ledger, vm)
            else:
                ledger.change(experiment, owner=SupervisedBy.HERE)
        elif self._offers is None:
            if context.due("offers", RETRY_SECONDS):
                find = partial(self._find, ledger.snapshot(experiment.id, context.now()), spec)
                context.calls.start("offers", find, self._on_offers)
        elif vm is None:
            self._request(history, spec, self._offers)
        elif status and (failure := status.failure):
            if history.billing:
                detail = (*failure.tail, failure.reason)
                node_state.mark_terminating(ledger, vm, TerminationReason.NEVER_READY, detail)
            else:
                reason = "The supervisor could not be installed"
                end_experiment(context, EndExperiment(State.FAILED, reason, failure.tail))
        elif vm.id in self._admitted and self._monitor.is_connected(vm.id):
            # Its role covers only these regions, and it does not know this machine's defaults.
            resources = spec.resources.model_copy(update={"regions": tuple(self._launcher.regions)})
            pinned = spec.model_copy(update={"resources": resources}).model_dump_json()
            owner = SupervisedBy.CONTROLLER
            ledger.change(experiment, owner=owner, spec=pinned, synced_at=context.now())
            context.add_event(f"{vm.id} supervises from now on. This machine may sleep.")
        elif vm.machine and self._monitor.is_connected(vm.id):
            admit = partial(context.provisioner.admit, vm.machine, self._launcher.regions)
            context.poll("admit", RETRY_SECONDS, admit, lambda _: self._admitted.add(vm.id))

    def _find(self, snapshot: Snapshot, spec: Spec) -> Offers:
        """Runs in the background, before a controller is requested."""
        provisioner, history = self._context.provisioner, snapshot.history
        self._context.check_ownership(history.experiment)
        if all(vm.ended_at for vm in history.controllers):
            with suppress(BucketError):  # an adopter should not take a resumed run for a paused one
                self._context.bucket.write(layout.EXPERIMENT, snapshot)
        nodes = offers.allowed(provisioner.offers(spec.resources.need), spec)
        # The bucket may be multi-region, or in a region that this account cannot launch in.
        regions, near = [offer.region for offer in nodes], history.experiment.bucket.region
        region = near if near in regions or not regions else regions[0]
        return Offers(*provisioner.supervisor_offers(region), nodes)

    def _on_offers(self, result: Offers | Exception) -> None:
        self._context.set_problem("offers", result)
        if isinstance(result, NotOffered):
            history = self._context.history()
            if history.billing and all(vm.ended_at for vm in history.controllers):
                self._supervise_here()
            else:
                end_experiment(self._context, cannot_launch(history, str(result)))
        elif not isinstance(result, Exception):
            self._offers = result
            self._launcher.regions = sorted({offer.region for offer in result.nodes})

    def _supervise_here(self) -> None:
        """Do without a controller, since running nodes must not wait for one."""
        self._context.update_experiment(owner=SupervisedBy.HERE)
        text = "No controller VM could be started, so this machine supervises from now on"
        self._context.add_event(text, important=True)

    def _request(self, history: History, spec: Spec, found: Offers) -> None:
        context, now = self._context, self._context.now()
        failures = tuple(context.ledger.launch_failures(context.experiment_id))
        inputs = PolicyInputs(now, spec, history, tuple(found.controllers), failures)
        reason = controller.permanent_failure(inputs)
        offer = controller.next_offer(inputs)
        last_reason = history.controllers[-1].end_reason if history.controllers else None
        failed = last_reason == TerminationReason.NEVER_READY
        if history.billing and (reason or failed or not offer):
            self._supervise_here()
        elif reason:
            end_experiment(context, cannot_launch(history, reason))
        elif reason := controller.limit_reached(inputs):
            end_experiment(context, EndExperiment(State.PAUSED, reason))
        elif offer:
            if not history.billing:
                context.update_experiment(state=State.PROVISIONING)
            rent = Rent(offer, float(int(now + controller.ttl(inputs, offer, found.nodes))))
            fields = {"role": "supervisor", "disk_gb": DISK_GB, "sources": (*found.image_sources,)}
            vm = node_state.request(context.ledger, context.experiment_id, rent, now, **fields)
            context.add_event(f"Requesting {vm.id} for the supervisor: {offer.instance_type}")

    def _send_config(self, history: History, vm: Node, spec: Spec) -> None:
        context, experiment = self._context, history.experiment
        if not (connection := self._monitor.connections.get(vm.id)):
            return
        started = connection.status and connection.status.phase == "ready"
        config = ControllerConfig(
            experiment.id,
            vm.id,
            context.provisioner.traits.end_command,
            None if started else Snapshot(0.0, history),
            tuple(context.ledger.pending_requests(experiment.id)),
            {name: value for name, value in context.environment.items() if name in spec.secrets},
            self._files(),
            str(self._home.cloud(experiment.cloud)) if vm.offer.traits.on_this_machine else None,
        )
        connection.send(config)

    def _sync(self, history: History, vm: Node) -> None:
        """Copy the controller's state, over SSH or else from the bucket. Take over if it ends."""
        context, connected = self._context, self._monitor.is_connected(vm.id)
        if vm.ended_at:
            fetch, done = partial(self._read_final, history, vm), partial(self._take_back, vm)
            context.poll("take back", RETRY_SECONDS, fetch, done, "bucket")
        elif connected and (snapshot := self._monitor.connections[vm.id].snapshot):
            self._connected_at = context.monotonic()
            self._copy(vm, snapshot)
        else:
            read = partial(self._read_snapshot, history)
            context.poll("snapshot", SNAPSHOT_SECONDS, read, partial(self._copy, vm), "bucket")
        if self._snapshot and not vm.ended_at and context.due("results", RESULTS_SECONDS):
            read_all = partial(self._reader.read_all, self._snapshot.history)
            context.calls.start("results", read_all, self._on_results)
        self._terminate_if_unresponsive(vm, connected)
        its_problem = self._snapshot.history.experiment.problem if self._snapshot else None
        context.update_experiment(problem=context.problem or its_problem)
        fresh = self._caught_up and (connected or (vm.adopted and vm.alive and vm.seen_at))
        # Only one that is still listed times out. One that is gone has a final state to wait for.
        listed = vm.alive and (vm.seen_at or 0) > context.now() - SYNC_TIMEOUT
        timed_out = listed and context.monotonic() - self._connected_at > SYNC_TIMEOUT
        if (fresh or context.problems or timed_out) and context.due("synced", 2):
            context.update_experiment(synced_at=context.now())

    def _terminate_if_unresponsive(self, vm: Node, connected: bool) -> None:
        """Terminate a controller that has not applied a pause or cancel, so that the laptop can."""
        context, pending = self._context, self._context.ledger.pending_requests(vm.experiment)
        unsent = not connected and any(r.state in (State.PAUSED, State.CANCELLED) for r in pending)
        theirs = self._snapshot.history.experiment if self._snapshot else None
        blocked = theirs and theirs.wanted != State.RUNNING and theirs.problem
        if not (unsent or blocked):
            self._responsive_at = context.monotonic()
        overdue = context.monotonic() - self._responsive_at > STOP_TIMEOUT
        if vm.alive and (overdue or (vm.adopted and pending)):
            context.add_event(
                f"Controller {vm.id} did not apply your request. "
                "Terminating it and supervising from this machine."
            )
            node_state.mark_terminating(context.ledger, vm)

    def _copy(self, vm: Node, snapshot: Snapshot | None, final: bool = False) -> None:
        """Copy a snapshot into this ledger, unless it is stale or not from this controller."""
        if not snapshot or (self._snapshot and snapshot.time <= self._snapshot.time and not final):
            return
        ledger, theirs = self._context.ledger, snapshot.history.experiment
        with ledger.transaction():
            ours = ledger.experiment(theirs.id)
            owners = SupervisedBy.CONTROLLER, SupervisedBy.THIS_CONTROLLER
            if (ours.owner, theirs.owner) != owners or snapshot.history.controllers[-1].id != vm.id:
                return
            if not (version := self._home.controller_version(theirs.id, vm.id)).exists():
                version.write_text(snapshot.version)
            self._snapshot = snapshot
            ledger_sync.copy(ledger, snapshot, vm.adopted)
            kept = ["owner", "synced_at", "supervisor_pid", "profile", "problem"]
            # The experiment has not ended here while its controller still bills.
            kept += ["state", "held_until"] if theirs.inactive and not final else []
            ledger.add(replace(theirs, **{name: getattr(ours, name) for name in kept}))
            for request in ledger.pending_requests(theirs.id):
                if request.number <= theirs.last_request:
                    ledger.remove(request)

    def _on_results(self, results: ingest.Results | Exception) -> None:
        self._context.set_problem("bucket", results)
        if isinstance(results, Exception):
            self._reader = ingest.ResultReader(self._context.bucket)
        else:
            self._caught_up = True
            ledger_sync.store_results(self._context.ledger, results)

    def _read_snapshot(self, history: History) -> Snapshot | None:
        """Runs in the background. The bucket's, unless this ledger has had a later one over SSH."""
        stored = self._context.bucket.read(layout.EXPERIMENT, Snapshot)
        return None if stored and ledger_sync.is_behind(stored.history, history) else stored

    def _read_final(self, history: History, vm: Node) -> tuple[Snapshot | None, ingest.Results]:
        """Runs in the background. Reads an ended controller's last snapshot, and all results."""
        bucket = self._context.bucket
        found = filter(None, [self._read_snapshot(history), self._snapshot])
        own = [s for s in found if s.history.controllers and s.history.controllers[-1].id == vm.id]
        last = max(own, key=lambda snapshot: snapshot.time, default=None)
        return last, ingest.ResultReader(bucket).read_all(last.history if last else history)

    def _take_back(self, vm: Node, final: tuple[Snapshot | None, ingest.Results]) -> None:
        context, ledger, (snapshot, results) = self._context, self._context.ledger, final
        with ledger.transaction():
            self._copy(vm, snapshot, final=True)
            ledger_sync.store_results(ledger, results)
            ledger_sync.take_over(ledger, results)
            if context.experiment().inactive:
                context.update_experiment(supervisor_pid=None)
            elif vm.detail in ((KnownReason.RENEW_CONTROLLER,), (KnownReason.RENEW_FOR_BUDGET,)):
                context.update_experiment(owner=SupervisedBy.CONTROLLER_PENDING)
            else:
                text = f"{vm.id} is gone, so this machine supervises from now on"
                context.add_event(text, important=True)
            for request in ledger.pending_requests(vm.experiment):
                ledger.remove(request)
                user_requests.apply(ledger, request, context.now())
