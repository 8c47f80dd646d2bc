"""Launch a machine for each REQUESTED node, and record the launches that fail."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from elastictrain.nodes import image_choice
from elastictrain.policy import launch_failures, repeated_failures
from elastictrain.records import Experiment, LaunchFailure, Node, NodeState, jobs_of
from elastictrain.spec import Spec
from elastictrain.storage.bucket import BucketError
from elastictrain.supervisor import node_state, ownership
from elastictrain.supervisor.context import Context
from provisioners import errors
from provisioners.types import LaunchRequest, Machine, Startup, Tags

RETRY_SECONDS = 3.0
UNANSWERED_SECONDS = 120.0  # of launches with no clear answer, after which another zone is tried
STALE_SECONDS = 60.0  # of sleep, after which a launch call and its quota error are outdated


def describe(node: Node) -> str:
    where = f", {node.offer.market} {node.offer.instance_type} in {node.offer.zone}"
    return node.id + where if node.offer.traits.billed else node.id


def is_capacity_probe(node: Node, failures: Sequence[LaunchFailure]) -> bool:
    """Whether the launch is likely to fail. It then gets an event only if it succeeds."""
    earlier = [failure for failure in failures if failure.time <= node.requested_at]
    failed_here = any(failure.pool == " ".join(node.pool) for failure in earlier)
    return failed_here or bool(launch_failures.capacity_errors(earlier, node.requested_at))


class NodeLauncher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._unanswered_since: dict[str, float] = {}  # by node
        self.regions: list[str] = []  # in which a controller launched here may launch nodes

    def reconcile(self, experiment: Experiment, nodes: Sequence[Node], spec: Spec) -> None:
        context = self._context
        # The first node in a region pins the image for those that follow.
        pinned = {(n.offer.region, n.sources): n.image for n in reversed(nodes) if n.image}
        for node in nodes:
            if node.state != NodeState.REQUESTED or node.offer.traits.batch:
                continue
            version = experiment.version
            sources = node.sources or tuple(image_choice.sources(spec, version, node.offer))
            place = node.offer.region, sources
            if image := node.image or pinned.get(place):
                if context.due(("launch", node.id), RETRY_SECONDS):
                    self._launch(experiment, spec, node, image)
            elif context.due(("image", place), RETRY_SECONDS):
                node = context.ledger.change(node, sources=sources)
                find = partial(context.provisioner.image, node.offer.region, sources)
                context.calls.start(("image", place), find, partial(self._on_image, node))

    def _on_image(self, node: Node, result: str | Exception) -> None:
        if isinstance(result, Exception):
            self._on_error(node, result)
        else:
            self._context.set_problem("launch", None)
            self._context.ledger.change(node, image=result)
            self._context.make_due(("image", (node.offer.region, node.sources)))

    def submit_jobs(
        self,
        experiment: Experiment,
        nodes: Sequence[Node],
        spec: Spec,
        startup: Callable[[list[Node]], Startup],
    ) -> None:
        """Launch the REQUESTED nodes of each batch job in one call. `startup` runs within it."""
        context = self._context

        def submit(job: list[Node]) -> list[Machine]:
            context.check_ownership(experiment)
            requests = [self._request(experiment, spec, node, "") for node in job]
            return context.provisioner.launch_job(requests, startup(job))

        def done(job: list[Node], result: list[Machine] | Exception) -> None:
            with context.ledger.transaction():
                for rank, node in enumerate(job):
                    self._on_launch(node, result if isinstance(result, Exception) else result[rank])
                if not isinstance(result, Exception) and result[0].job:
                    context.add_event(f"Submitted job {result[0].job.id}")

        for job in jobs_of(nodes):
            key, states = ("launch", job[0].id), {node.state for node in job}
            if states == {NodeState.REQUESTED} and context.due(key, RETRY_SECONDS):
                with context.ledger.transaction():
                    for node in job:
                        context.ledger.change(node, sent_at=context.now())
                context.calls.start(key, partial(submit, job), partial(done, job))

    def _request(self, experiment: Experiment, spec: Spec, node: Node, image: str) -> LaunchRequest:
        return LaunchRequest(
            node.token,
            Tags(experiment.ledger, experiment.id, node.id, int(node.expires_at)),
            node.offer,
            image,
            node.disk_gb,
            self._context.public_key,
            experiment.bucket,
            node.price_cap,
            experiment.version.reads,
            node.role,
            spec.resources.nodes[-1],
            spec.resources.nodes[0],
        )

    def _launch(self, experiment: Experiment, spec: Spec, node: Node, image: str) -> None:
        context, request = self._context, self._request(experiment, spec, node, image)
        request = replace(request, avoid_zones=repeated_failures.failing_zones(context.history()))

        def has_slept() -> bool:
            return context.now() - context.monotonic() - clock_offset > STALE_SECONDS

        def launch() -> Machine:
            context.check_ownership(experiment)
            if experiment.bucket.endpoint:  # without the store's keys, a node could only wait
                context.add_secret(experiment.address())
            if node.role == "supervisor":
                context.provisioner.delegate(request, self.regions)
            if has_slept():  # the ledger may have closed the node meanwhile
                raise errors.TryAgain("This machine slept before the request was sent.")
            return context.provisioner.launch(request)

        def done(result: Machine | Exception) -> None:
            # The nodes that held the quota then may have been gone for long.
            if isinstance(result, errors.NoQuota) and has_slept():
                result = errors.TryAgain(str(result))
            self._on_launch(node, result)

        clock_offset = context.now() - context.monotonic()
        # Written first: after a crash, nothing else would say that a machine may exist.
        context.ledger.change(node, image=image, sent_at=context.now())
        context.calls.start(("launch", node.id), launch, done)

    def _on_launch(self, before: Node, result: Machine | Exception) -> None:
        context, node = self._context, self._context.ledger.node(before.id)
        if not isinstance(result, Exception):
            context.set_problem("launch", None)
            if node.machine is None:
                node_state.record_machine(context.ledger, node, result, sent_at=context.now())
            if is_capacity_probe(node, context.ledger.launch_failures(node.experiment)):
                verb = "Rented" if node.offer.traits.billed else "Started"
                context.add_event(f"{verb} {describe(node)}")
            context.make_due(("list", node.offer.region))
        elif node.machine is None:
            unsent = ownership.OwnershipError | BucketError
            had_no_effect = isinstance(result, errors.CloudError | unsent)
            had_no_effect &= not isinstance(result, errors.OutcomeUnknown)
            sent_at = before.sent_at if had_no_effect else context.now()
            self._on_error(context.ledger.change(node, sent_at=sent_at), result)

    def _on_error(self, node: Node, error: Exception) -> None:
        context, ledger = self._context, self._context.ledger
        refused = self._as_refused(node, error)
        context.set_problem("launch", None if refused else error)
        if refused:
            with ledger.transaction():
                self._record_failure(node, refused)
                if node.sent_at is None:
                    node_state.discard(ledger, node)
                else:  # an earlier call may have got through; a listing will tell
                    node_state.mark_terminating(ledger, node, reason=None)

    def _as_refused(self, node: Node, error: Exception) -> errors.Refused | None:
        """None if the same request should be retried. Otherwise another offer is tried."""
        if isinstance(error, errors.Refused):
            return error
        if isinstance(error, errors.OutcomeUnknown):
            now = self._context.monotonic()
            overdue = now - self._unanswered_since.setdefault(node.id, now) > UNANSWERED_SECONDS
            return errors.NoCapacity(str(error)) if overdue else None
        transient = isinstance(error, errors.NoLogin | errors.TryAgain)
        if transient or not isinstance(error, errors.CloudError):
            return None
        # An organisation's policy may deny one market or region, and allow the next.
        scope = errors.Scope.MARKET if isinstance(error, errors.NoPermission) else errors.Scope.POOL
        return errors.Refused(str(error), scope)

    def _record_failure(self, node: Node, error: errors.Refused) -> None:
        context, pool, now = self._context, " ".join(node.pool), self._context.now()
        experiment, earlier = context.experiment(), context.ledger.launch_failures(node.experiment)
        failure = LaunchFailure(
            experiment.id, pool, node.offer, "not offered", error.scope, str(error), now
        )
        held = False
        if isinstance(error, errors.NoCapacity):
            failure = replace(failure, kind="capacity")
        elif isinstance(error, errors.NoQuota):
            nodes = context.ledger.recent_nodes(now - 2 * launch_failures.QUOTA_HELD_SECONDS)
            held = bool(launch_failures.quota_holders(failure, nodes, experiment.resumed_at))
            size = experiment.settings["resources"]["nodes"][-1] if node.role == "node" else 1
            used_by_others = not held and (error.nodes_allowed or 0) >= size
            failure = replace(failure, kind="capacity" if used_by_others else "quota")
        recent = [f for f in earlier if now - f.time < launch_failures.RECENT_SECONDS]
        last = next((f for f in recent if (f.pool, f.kind) == (pool, failure.kind)), None)
        count = last.count + (last.time < node.requested_at) if last else 1  # once for a group
        context.ledger.add(replace(failure, count=count))
        if failure.kind == "capacity":
            if not launch_failures.capacity_errors(earlier, now):
                retry = " Retrying in every allowed zone until one has capacity."
                context.add_event(str(error) + retry * node.offer.traits.billed)
        elif not (last or any(other.message == failure.message for other in recent)):
            wait = "\nA node that is ending may hold its quota for some minutes. Retrying."
            context.add_event(str(error) + (wait if held else ""))
