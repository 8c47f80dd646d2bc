"""One pass of the supervisor: observe, decide, act."""

from dataclasses import replace
from functools import lru_cache, partial

from elastictrain.common.errors import BadInput
from elastictrain.nodes import image_choice
from elastictrain.policy import estimates, launch_failures, offers, repeated_failures
from elastictrain.policy.deadline import ZoneHistory
from elastictrain.policy.decide import decide, state_of, waiting_reason
from elastictrain.policy.inputs import PolicyInputs
from elastictrain.records import ENDED_STATES, History, LaunchFailure, Node, Snapshot, SupervisedBy
from elastictrain.spec import Spec
from elastictrain.storage import layout
from elastictrain.supervisor import batch_jobs, ownership
from elastictrain.supervisor.agent_monitor import AgentMonitor
from elastictrain.supervisor.apply import apply, end_experiment
from elastictrain.supervisor.context import Context
from elastictrain.supervisor.desired_state import desired_state
from elastictrain.supervisor.node_buckets import NodeBuckets
from elastictrain.supervisor.node_launcher import NodeLauncher
from elastictrain.supervisor.node_reconciler import NodeReconciler
from elastictrain.supervisor.results import ResultCollector
from provisioners import Provisioner
from provisioners.errors import NotOffered
from provisioners.types import Market, Offer, Startup

OFFERS_SECONDS = 600.0
RETRY_SECONDS = 5.0
ZONE_HISTORY_SECONDS = 14 * 86400.0  # preemptions and launch failures of all experiments
PUBLISH_SECONDS = 1.5  # GCS allows one write a second to an object
MAX_ROUNDS = 200

parse_spec = lru_cache(maxsize=1)(Spec.model_validate_json)


class Supervisor:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._monitor = AgentMonitor(context)
        self._launcher = NodeLauncher(context)
        self._reconciler = NodeReconciler(context, self._monitor, "node")
        self._results = ResultCollector(context, self._monitor)
        self._buckets = NodeBuckets(context)
        self._offers: tuple[Offer, ...] = ()
        self._zones: dict[str, ZoneHistory] = {}
        self._gb_per_hour: float | None = None
        self._save_gap: float | None = None
        self._published: object = None

    def tick(self) -> bool:
        """Run one pass, without waiting for any remote call. False once the experiment is over."""
        context, ledger = self._context, self._context.ledger
        context.calls.finish()
        # One transaction, so that no command can change what a decision rests on.
        with ledger.transaction():
            self._monitor.poll(ledger.nodes(context.experiment_id, "node"))
            self._results.record_statuses()
            for _ in range(MAX_ROUNDS):
                if not (actions := decide(inputs := self._observe())):
                    break
                for action in actions:
                    apply(context, inputs, action)
            if self._update_state(inputs):
                return False
        history, traits = inputs.history, context.provisioner.traits
        self._launcher.reconcile(history.experiment, history.nodes, inputs.spec)
        startup = partial(self._startup, inputs)
        self._launcher.submit_jobs(history.experiment, history.nodes, inputs.spec, startup)
        self._reconciler.reconcile(history.experiment, history.nodes)
        self._results.poll(inputs)
        self._refresh_offers(inputs)
        self._publish(history)
        nodes = [inputs.nodes[name] for name in self._monitor.connections]
        for name, bucket in self._buckets.addresses(history.experiment, nodes).items():
            desired = desired_state(inputs, inputs.nodes[name], traits, context.environment, bucket)
            self._monitor.connections[name].send(desired)
        return True

    def _startup(self, inputs: PolicyInputs, nodes: list[Node]) -> Startup:
        """Runs in the background."""
        context, traits = self._context, self._context.provisioner.traits
        bucket = self._buckets.fetch(inputs.experiment, nodes[0])
        desired = desired_state(inputs, nodes[0], traits, context.environment, bucket)
        return batch_jobs.startup(context, inputs, nodes, desired)

    def _observe(self) -> PolicyInputs:
        context, monitor, history = self._context, self._monitor, self._context.history()
        spec = parse_spec(history.experiment.spec)
        failures = tuple(context.ledger.launch_failures(context.experiment_id))
        return PolicyInputs(
            now=context.now(),
            spec=spec,
            history=history,
            offers=self._offers,
            failures=failures,
            zones=self._zones,
            statuses=monitor.statuses,
            connected=frozenset(filter(monitor.is_connected, monitor.connections)),
            connected_at=monitor.connected_at,
            heard_at=monitor.heard_at,
            watching_since=monitor.watching_since,
            listed_at=self._reconciler.listed_at,
            leftovers_at=self._reconciler.leftovers_at,
            collected=frozenset(self._results.collected),
            checkpoint_gb_per_hour=self._gb_per_hour,
            seconds_between_saves=self._save_gap,
            last_checkpoint=next(iter(context.ledger.checkpoints(context.experiment_id, 1)), None),
            missing_secrets=tuple(name for name in spec.secrets if name not in context.environment),
            other_nodes=self._other_nodes(failures),
        )

    def _other_nodes(self, failures: tuple[LaunchFailure, ...]) -> tuple[Node, ...]:
        """The nodes of other experiments that may explain a recent quota error."""
        context = self._context
        since = context.now() - launch_failures.PERMANENT_PAUSE
        if not any(failure.kind == "quota" and failure.time > since for failure in failures):
            return ()
        nodes = context.ledger.recent_nodes(since - launch_failures.QUOTA_HELD_SECONDS)
        return tuple(node for node in nodes if node.experiment != context.experiment_id)

    def _update_state(self, inputs: PolicyInputs) -> bool:
        """Write the state that `etrain status` shows. True once it has ended and nothing bills."""
        context, experiment, state = self._context, inputs.experiment, state_of(inputs)
        if state not in ENDED_STATES or inputs.history.billing or self._reconciler.has_untracked:
            state = experiment.state if state in ENDED_STATES and not inputs.holding else state
            context.ledger.refresh(experiment, state=state, problem=context.problem)
            if inputs.running:
                reason = None if context.problem else waiting_reason(inputs)
                context.ledger.refresh(experiment, reason=reason)
            return False
        if not experiment.inactive:
            # If the supervisor was not running, the nodes may have ended long ago.
            last_end = max((node.ended_at or 0.0 for node in inputs.history.nodes), default=0.0)
            ended_at = last_end if last_end > experiment.resumed_at else inputs.now
            context.update_experiment(
                state=state,
                problem=None,
                ended_at=ended_at,
                active_seconds=experiment.active_seconds + ended_at - experiment.resumed_at,
                supervisor_pid=None,
                held_until=None,
            )
        return True

    def _refresh_offers(self, inputs: PolicyInputs) -> None:
        context = self._context
        interval = OFFERS_SECONDS if self._offers else RETRY_SECONDS
        if inputs.running and context.due("offers", interval):
            find = partial(_rentable_offers, context.provisioner, inputs.spec)
            context.calls.start("offers", find, self._on_offers)
        if context.due("zones", 60):
            since = inputs.now - ZONE_HISTORY_SECONDS
            nodes = context.ledger.recent_nodes(since)
            failures = context.ledger.recent_launch_failures(since)
            self._zones = offers.zone_history(nodes, failures, inputs.now)
            saves = context.ledger.checkpoints(context.experiment_id, last=5)
            self._gb_per_hour, self._save_gap = estimates.checkpoint_rates(saves)

    def _on_offers(self, result: list[Offer] | Exception) -> None:
        if isinstance(result, NotOffered | BadInput) and not self._offers:
            end = repeated_failures.cannot_launch(self._context.history(), str(result))
            end_experiment(self._context, end)
            return
        self._context.set_problem("offers", None if self._offers else result)
        if not isinstance(result, Exception):
            self._offers = tuple(offer for offer in result if offer.zone) or self._offers

    def _publish(self, history: History) -> None:
        """Keep a snapshot in the bucket, from which another install can adopt the experiment."""
        context, experiment = self._context, history.experiment
        # From the launch call on, since an adopter must know of every node that may bill.
        sent = [node for node in history.nodes if node.machine or node.sent_at]
        fingerprint = (
            (experiment.state, experiment.wanted, experiment.spec, experiment.last_request),
            [trial.state for trial in history.trials],
            [(n.id, n.state, n.host_keys, n.end_reason) for n in sent],
            [generation.result for generation in history.generations],
            # A laptop that cannot reach its controller reads the progress from this snapshot.
            experiment.owner == SupervisedBy.THIS_CONTROLLER and context.now() // 60,
        )

        def done(error: Exception | None) -> None:
            self._published = None if error else fingerprint

        if fingerprint != self._published and context.due("publish", PUBLISH_SECONDS):
            snapshot = context.ledger.snapshot(experiment.id, context.now())
            context.calls.start("publish", partial(publish, context, snapshot), done)


def _rentable_offers(provisioner: Provisioner, spec: Spec) -> list[Offer]:
    """The matching offers, without those that the account's quotas or policies rule out.

    The plan leaves them out too. If a whole market is ruled out it is kept, so that the launch
    error tells the user the fix.
    """
    provisioner.account()  # without credentials, the offers would be estimates
    found = image_choice.check(spec, provisioner.offers(spec.resources.need))
    allowed, nodes = offers.allowed(found, spec), spec.resources.nodes
    need = replace(spec.resources.need, nodes=nodes[0], most_nodes=nodes[-1])
    blocked = provisioner.obstacles(allowed, need)
    for market in Market:
        left = {offer for offer in allowed if offer.market == market and offer not in blocked}
        # Drop the expensive ones too, or the failover limit would rise with the cheapest price.
        if left and any(offer.market == market for offer in blocked):
            found = [offer for offer in found if offer.market != market or offer in left]
    return found


def publish(context: Context, snapshot: Snapshot) -> None:
    if context.ledger_id:
        ownership.check_owner(context.bucket, snapshot.history.experiment, context.ledger_id)
    context.bucket.write(layout.EXPERIMENT, snapshot)
