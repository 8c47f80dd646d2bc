"""Update the ledger's nodes from the cloud's listings, and terminate those that should end."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from elastictrain.common.protocol import AgentStatus
from elastictrain.common.serialization import FormatError
from elastictrain.policy import node_loss
from elastictrain.records import (
    Experiment,
    Node,
    NodeState,
    Pool,
    State,
    SupervisedBy,
    TerminationReason,
    role_of,
)
from elastictrain.storage import layout
from elastictrain.storage.bucket import BucketError
from elastictrain.supervisor import batch_jobs, ledger_sync, node_state, ownership
from elastictrain.supervisor.agent_monitor import AgentMonitor
from elastictrain.supervisor.context import Context
from provisioners.errors import CloudError
from provisioners.types import Machine, MachineState, Market, Price, Traits

FAST_POLL_SECONDS = 1.0
SLOW_POLL_SECONDS = 30.0
JOB_POLL_SECONDS = 2.0  # at the least: a cluster's scheduler serves many users
KEY_READS_A_SECOND = 8  # of host keys, shared among the nodes; each gets at least one
UNLISTED_SECONDS = 90.0  # that a new machine may take to show in listings
TERMINATE_SECONDS = 5.0
PRICE_SECONDS = 600.0
FRESH_SECONDS = 20.0  # for which a heartbeat shows that its node is running

_STOPPING = (MachineState.ENDING, MachineState.GONE)


@dataclass
class Listing:
    """A region's machines, with what is needed to tell why and when the stopped ones ended."""

    asked_at: float
    machines: list[Machine]
    heartbeats: dict[str, AgentStatus | None] = field(default_factory=dict)
    boot_logs: dict[str, str] = field(default_factory=dict)
    prices: dict[Pool, list[Price]] = field(default_factory=dict)


class NodeReconciler:
    """Handles the machines of one `role`: the nodes, or the controllers."""

    def __init__(self, context: Context, monitor: AgentMonitor, role: str) -> None:
        self._context, self._monitor, self._role = context, monitor, role
        self._untracked: dict[str, list[Machine]] = {}  # by region
        self._polled: set[str] = set()  # regions
        self.listed_at = 0.0  # see `PolicyInputs.listed_at`
        self.leftovers_at = -math.inf  # see `PolicyInputs.leftovers_at`

    @property
    def has_untracked(self) -> bool:
        """Whether the last listings showed a machine that belongs to no billing node."""
        return any(self._untracked.values())

    def reconcile(self, experiment: Experiment, nodes: Sequence[Node]) -> None:
        context, billing = self._context, [node for node in nodes if node.billing]
        by_region: dict[str, list[Node]] = {r: [] for r, found in self._untracked.items() if found}
        keys_interval = min(FAST_POLL_SECONDS, len(billing) / KEY_READS_A_SECOND)
        for node in billing:
            is_sent = node.sent_at is not None
            if is_sent or (node.alive and self._may_have_leftovers(experiment, node.offer.region)):
                by_region.setdefault(node.offer.region, []).append(node)
            elif not node.alive:
                node_state.discard(context.ledger, node)
            if node.machine and not node.alive:
                self._terminate(experiment, node.machine, node)
            elif node.machine and not node.host_keys and context.provisioner.uses_ssh:
                self._pin_host_keys(node, node.machine, keys_interval)
        for pool, members in _spot_pools(n for n in billing if n.alive and n.ready_at).items():
            prices, done = partial(self._fetch_prices, members), partial(self._on_prices, members)
            if context.due(("prices", pool), PRICE_SECONDS):
                context.calls.start(("prices", pool), prices, done)
        for region in self._polled - by_region.keys():
            context.set_problem(("list", region), None)
        self._polled |= by_region.keys()
        for region, members in by_region.items():
            interval = min(map(self._poll_seconds, members), default=FAST_POLL_SECONDS)
            listing = partial(self._list, experiment, region, members)
            context.poll(("list", region), interval, listing, partial(self._on_listing, region))
            for machine in self._untracked.get(region, []):
                self._terminate(experiment, machine)

    def _may_have_leftovers(self, experiment: Experiment, region: str) -> bool:
        """Whether an earlier supervisor may have left machines there that no snapshot has."""
        may_have_taken_over = experiment.nodes_requested >= ledger_sync.UNSEEN_NODES
        return may_have_taken_over and region not in self._untracked  # not listed yet

    def _poll_seconds(self, node: Node) -> float:
        batch = node.offer.traits.batch
        if batch and self.listed_at < self._monitor.watching_since:
            return JOB_POLL_SECONDS
        if node.alive and self._monitor.is_connected(node.id):
            return SLOW_POLL_SECONDS
        waited = self._context.now() - node.requested_at if node.alive and node.queued else 0.0
        in_queue = min(max(JOB_POLL_SECONDS, waited / 10), SLOW_POLL_SECONDS)
        return in_queue if batch else FAST_POLL_SECONDS

    def _pin_host_keys(self, node: Node, machine: Machine, interval: float) -> None:
        def pin(keys: list[str]) -> None:
            self._context.ledger.change(node, host_keys=tuple(keys))

        if machine.state == MachineState.RUNNING:
            read = partial(self._context.provisioner.host_keys, machine)
            self._context.poll(("keys", node.id), interval, read, pin, "host keys")

    def _fetch_prices(self, nodes: list[Node]) -> list[Price]:
        """Runs in the background. The last entry marks up to when the price is known."""
        first, asked_at = min(nodes, key=lambda node: node.requested_at), self._context.now()
        found = self._context.provisioner.prices(first.offer, first.requested_at)
        return found and [*found, Price(max(asked_at, found[-1].since), found[-1].price)]

    def _on_prices(self, nodes: list[Node], result: list[Price] | Exception) -> None:
        ledger = self._context.ledger
        if result and not isinstance(result, Exception):
            with ledger.transaction():
                for node in nodes:
                    if ledger.node(node.id).billing:
                        ledger.change(node, prices=_since(result, node.requested_at))

    def _terminate(
        self, experiment: Experiment, machine: Machine, node: Node | None = None
    ) -> None:
        context, key, sent_at = self._context, ("terminate", machine.id), self._context.now()

        def terminate() -> float:
            context.check_ownership(experiment)
            context.provisioner.terminate(machine)
            return context.now()

        def done(result: float | Exception) -> None:
            context.set_problem(key, result)
            context.make_due(("list", machine.region))
            # The call also succeeds for a machine that is too new for the cloud to know it.
            if node and not isinstance(result, Exception) and _must_be_listed(node, sent_at):
                gone_at = context.ledger.node(node.id).gone_at
                context.ledger.change(node, gone_at=min(gone_at or result, result))

        # A batch job that is ending needs one more call, which deletes its files.
        ending = machine.state == MachineState.ENDING and not machine.job
        under_way = node and ending and key not in context.problems
        if context.due(key, SLOW_POLL_SECONDS if under_way else TERMINATE_SECONDS):
            context.calls.start(key, terminate, done)

    def _list(self, experiment: Experiment, region: str, nodes: list[Node]) -> Listing:
        """Runs in the background."""
        provisioner, asked_at = self._context.provisioner, self._context.now()
        listing = Listing(asked_at, provisioner.machines(region, experiment.ledger, experiment.id))
        states = {machine.id: machine.state for machine in listing.machines}
        if not nodes or any(not node.machine or node.machine.id not in states for node in nodes):
            ownership.check_account(provisioner, experiment)
        started = {m.tags.node for m in listing.machines if m.job and m.job.started_at}
        gone, cancelled = [], experiment.wanted == State.CANCELLED
        for node in nodes:
            missing = MachineState.GONE if _must_be_listed(node, asked_at) else None
            state = states.get(node.machine.id, missing) if node.machine else missing
            if state == MachineState.GONE:
                gone.append(node)
            if node.id in started and not cancelled and (node.rank is None or state in _STOPPING):
                # It may have trained by itself, so the listing fails if this cannot be read.
                key = layout.heartbeat(node.id)
                listing.heartbeats[node.id] = self._context.bucket.read(key, AgentStatus)
            elif state == MachineState.GONE or (state in _STOPPING and node.alive):
                with suppress(BucketError, FormatError):
                    heartbeat = self._context.bucket.read(layout.heartbeat(node.id), AgentStatus)
                    listing.heartbeats[node.id] = heartbeat
            if state in _STOPPING and node.alive and node.machine and node.ready_at is None:
                with suppress(CloudError):
                    listing.boot_logs[node.id] = provisioner.boot_log(node.machine)
        for pool, members in _spot_pools(gone).items():
            with suppress(CloudError):
                listing.prices[pool] = self._fetch_prices(members)
        return listing

    def _on_listing(self, region: str, listing: Listing) -> None:
        for name, heartbeat in listing.heartbeats.items():
            self._monitor.update_status(name, heartbeat)
        tagged: dict[str, list[Machine]] = {}
        for one in listing.machines:
            tagged.setdefault(one.tags.node, []).append(one)
        ledger, tracked = self._context.ledger, set()
        with ledger.transaction():
            # With their heartbeats, which only the next listing has.
            if batch_jobs.record_successors(self._context, listing.machines):
                self.listed_at = 0.0
                self._context.make_due(("list", region))
                return
            self.listed_at = listing.asked_at
            for node in ledger.nodes(self._context.experiment_id, self._role):
                if node.billing and node.offer.region == region:
                    machine = _own_machine(node, tagged.get(node.id, []))
                    self._update_node(node, machine, listing)
                    tracked.add(machine and machine.id)
        live = [m for m in listing.machines if m.state != MachineState.GONE and m.id not in tracked]
        # An experiment that is supervised here has no controller, unless an earlier owner left one.
        alone = self._role == "node" and self._context.experiment().owner == SupervisedBy.HERE
        untracked = [m for m in live if alone or role_of(m.tags.node) == self._role]
        if untracked and self._may_have_leftovers(self._context.experiment(), region):
            self.leftovers_at = listing.asked_at
        self._untracked[region] = untracked

    def _update_node(self, node: Node, machine: Machine | None, listing: Listing) -> None:
        ledger = self._context.ledger
        unsure = machine and not machine.job and machine.state != MachineState.RUNNING
        if unsure and node.state == NodeState.REQUESTED:
            # GCP lists an instance during its insert, even one that will fail. The launch call,
            # repeated if necessary, tells which it is.
            return
        if machine:
            node = node_state.record_machine(ledger, node, machine)
            if machine.state not in _STOPPING:
                outlived = listing.asked_at > (node.gone_at or math.inf) + Traits.shutdown_seconds
                gone_at = None if outlived else node.gone_at
                ledger.refresh(node, seen_at=listing.asked_at, gone_at=gone_at)
            elif machine.state == MachineState.GONE or not self._is_still_working(node, listing):
                self._record_end(node, listing, confirmed=machine.state == MachineState.GONE)
        elif self._is_missing(node, listing):
            # It counts as gone only after a terminate call and a second listing.
            self._record_end(node, listing, confirmed=not node.alive)

    def _is_still_working(self, node: Node, listing: Listing) -> bool:
        """GCP may list a node as stopping all through its notice, while it trains and saves."""
        status, now = self._monitor.statuses.get(node.id), self._context.now()
        in_notice = status and now < min(status.gone_at or 0.0, status.time + FRESH_SECONDS)
        if node.id not in listing.heartbeats:  # the bucket did not answer, which proves nothing
            in_notice = in_notice or now < (node.gone_at or 0.0)
        in_job = node.offer.traits.batch  # a job is listed as running until it has ended
        return node.alive and not in_job and bool(in_notice or self._monitor.is_connected(node.id))

    def _is_missing(self, node: Node, listing: Listing) -> bool:
        """Whether the node's absence from the listing has no harmless explanation."""
        return (
            node.state != NodeState.REQUESTED
            and _must_be_listed(node, listing.asked_at)
            and listing.asked_at >= (node.seen_at or 0.0)
            and not self._context.calls.pending(("launch", node.id))
            and not self._monitor.is_connected(node.id)
        )

    def _record_end(self, node: Node, listing: Listing, confirmed: bool) -> None:
        """Record why and when a node stopped. If that is `confirmed`, it bills no more."""
        context, ledger = self._context, self._context.ledger
        evidence = node_loss.Evidence(
            now=context.now(),
            status=self._monitor.statuses.get(node.id),
            heartbeat_read=node.id in listing.heartbeats,
            ended_at=node.machine.ended_at if node.machine else None,
            reason=node.machine.reason if node.machine else None,
        )
        if node.alive:
            reason = node_loss.termination_reason(node, evidence)
            if not node.end_reason:
                important = reason != TerminationReason.ENDED_ITSELF
                context.add_event(f"{node.id} is gone: {reason}", important)
            lines = (*listing.boot_logs.get(node.id, "").splitlines()[-20:], evidence.reason or "")
            detail = tuple(line for line in lines if line.strip())
            node = node_state.mark_terminating(ledger, node, reason, detail)
        latest = node_loss.latest_end(node, evidence)
        node = ledger.refresh(node, gone_at=latest)
        # A generation that a batch job started is recorded first, while its nodes are listed.
        if confirmed and not (evidence.status and evidence.status.own_start and node.rank is None):
            ended_at = max(node.began_at, node_loss.likely_end(node, evidence))
            stopped_by = latest + node.offer.traits.shutdown_seconds
            gone_at = min(evidence.ended_at or stopped_by, evidence.now)
            prices = _since(listing.prices.get(node.pool, []), node.requested_at) or node.prices
            node_state.mark_terminated(ledger, node, ended_at, gone_at=gone_at, prices=prices)
            if node.machine:
                context.set_problem(("terminate", node.machine.id), None)


def _must_be_listed(node: Node, time: float) -> bool:
    """True once the launch is 90 s old. Before that, listings may omit the machine."""
    return node.sent_at is not None and time > node.sent_at + UNLISTED_SECONDS


def _spot_pools(nodes: Iterable[Node]) -> dict[Pool, list[Node]]:
    pools: dict[Pool, list[Node]] = {}
    for node in nodes:
        if node.offer.market == Market.SPOT:
            pools.setdefault(node.pool, []).append(node)
    return pools


def _since(prices: list[Price], time: float) -> tuple[Price, ...]:
    first = max((n for n, price in enumerate(prices) if price.since <= time), default=0)
    return tuple(prices[first:])


def _own_machine(node: Node, tagged: list[Machine]) -> Machine | None:
    own = [machine for machine in tagged if not node.machine or machine.id == node.machine.id]
    return min(own, key=lambda machine: machine.state == MachineState.GONE, default=None)
