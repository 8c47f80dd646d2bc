"""Which nodes to rent, and which to release."""

import math

from elastictrain.common.protocol import INTERRUPTION_GRACE
from elastictrain.policy import budget, generation_results, launch_failures
from elastictrain.policy.actions import Action, EndExperiment, Release, Rent, StopGeneration
from elastictrain.policy.inputs import PolicyInputs
from elastictrain.policy.launch_failures import covering, is_permanent
from elastictrain.policy.placement import Placement, size_for
from elastictrain.records import KnownReason, Node, NodeState, Pool, State, TerminationReason
from provisioners.types import Market, Offer

SURVIVOR_SECONDS = 600.0  # for which the rest of a broken group waits for replacements
REQUEST_SECONDS = 600.0  # after which a launch request without an answer is given up
UNSENT_SECONDS = 60.0  # after which one that cannot be sent is replaced
UNREACHABLE_SECONDS = 60.0  # for a stop command to reach a node
STOP_SECONDS = 1800.0  # for the node to carry it out
SCARCE_SECONDS = 3600.0  # after a launch failure or a loss, a released node may be hard to replace
REFUND_SECONDS = 3600.0  # EC2 charges nothing for a spot instance that it interrupts this young
ADOPTED = "An adopted node cannot be told to save, so work since the last checkpoint is lost."


def release_unusable(inputs: PolicyInputs) -> list[Action]:
    """Release the nodes that will never train again, whatever the experiment does next."""
    actions: list[Action] = []
    not_stopping = _not_stopping(inputs)
    for node in (node for node in inputs.history.nodes if node.alive):
        status = inputs.current_status(node)
        if node.preempt_at is not None and inputs.now >= node.preempt_at:
            actions.append(Release(node, TerminationReason.PREEMPTED))
        elif inputs.holding and node.state == NodeState.RUNNING and not node.end_reason:
            continue
        elif status and status.failure:
            detail = (*status.failure.tail, status.failure.reason)
            actions.append(Release(node, TerminationReason.NEVER_READY, detail))
        elif node.state == NodeState.REQUESTED and _is_stale(inputs, node):
            actions.append(Release(node))
        elif node.state == NodeState.REQUESTED and _is_past_max_price(inputs, node):
            actions.append(Release(node, detail=("It costs more than the new limits.max_price.",)))
        elif _awaits_refund(inputs, node):
            continue
        elif node.id not in inputs.busy and (node.end_reason or node.adopted or not inputs.running):
            actions.append(Release(node))
        elif node.id in not_stopping:
            actions.append(Release(node, detail=(ADOPTED if node.adopted else "It did not stop.",)))
    return actions


def _awaits_refund(inputs: PolicyInputs, node: Node) -> bool:
    """Whether to let the cloud end a node that has a notice, because it is then free of charge."""
    refunded = node.offer.traits.first_hour_refunded and node.offer.market == Market.SPOT
    preempted = node.end_reason == TerminationReason.PREEMPTED and not node.preempt_at
    if not (refunded and preempted and node.gone_at):
        return False
    # A search would rent no replacement meanwhile, and a user who pauses would have to wait.
    if inputs.spec.search or not inputs.running or node.id in inputs.busy:
        return False
    young = node.gone_at - node.requested_at < REFUND_SECONDS
    return young and inputs.now < node.gone_at + INTERRUPTION_GRACE


def _is_stale(inputs: PolicyInputs, request: Node) -> bool:
    """Whether a request is too old, since a node's cost, TTL and boot time all count from it."""
    blocked = request.sent_at is None and inputs.experiment.problem
    return inputs.now - request.requested_at > (UNSENT_SECONDS if blocked else REQUEST_SECONDS)


def _is_past_max_price(inputs: PolicyInputs, request: Node) -> bool:
    limit = inputs.spec.limits.max_price
    return limit is not None and request.offer.hourly > limit


def _not_stopping(inputs: PolicyInputs) -> set[str]:
    """The nodes that have not obeyed a stop command. Time counts only while it could be sent."""
    found, now = set(), inputs.now
    for generation in inputs.history.open_generations:
        if generation.command_at is None:
            continue
        since = max(generation.command_at, inputs.watching_since)
        for node, exited in generation_results.exits(inputs, generation).items():
            connected_at = now if node in inputs.connected else inputs.connected_at.get(node, since)
            unreachable = now - max(since, connected_at) > UNREACHABLE_SECONDS
            if (one := inputs.nodes[node]).adopted:  # only a notice makes it save
                unreachable = not (one.end_reason and now < (one.gone_at or 0.0))
            if not exited and (unreachable or now - since > STOP_SECONDS):
                found.add(node)
    return found


def release_spare(inputs: PolicyInputs, placement: Placement) -> list[Action]:
    spare: list[Node] = []
    training = any(node.id in inputs.busy for node in inputs.usable)
    for pool, nodes in placement.held.items():
        idle = [node for node in nodes if node.id not in inputs.busy]
        # Those that are furthest from training come last, and are released first.
        idle.sort(key=lambda node: (node.rank is None, node.ready_at is None, not node.machine))
        busy = len(nodes) - len(idle)
        excess = idle[max(0, size_for(inputs, len(nodes)) - busy) :]
        if placement.wait or (pool != placement.target and training and not busy):
            spare += idle
        elif len(nodes) > inputs.sizes[-1]:
            spare += excess
        elif covering(placement.failures, nodes[0].offer):
            spare += [node for node in excess if not should_keep(inputs, placement, node)]
        elif pool != placement.target:
            spare += [node for node in excess if _waited_enough(inputs, node)]
        if spare:
            break  # the quota that these nodes free may complete the group in another pool
    return [release(inputs, placement, node) for node in spare]


def release(inputs: PolicyInputs, placement: Placement, node: Node) -> Release:
    """Release a spare node, and record it if the quota is too small for its group."""
    failures = covering(placement.failures, node.offer)
    short = any(failure.kind == "quota" and is_permanent(inputs, failure) for failure in failures)
    return Release(node, detail=(KnownReason.SHORT_OF_QUOTA,) if short else ())


def should_keep(inputs: PolicyInputs, placement: Placement, node: Node) -> bool:
    """Whether to keep an idle node although no more can be launched in its pool.

    One that has trained is kept for a while, and any node while quota is about to be freed.
    So is a spare beside a whole group on the user's own hosts, since the next retry, seconds
    later, would only start it again.
    """
    is_spare = bool(size_for(inputs, len(placement.held[node.pool])))
    for_a_while = node.rank is not None or (is_spare and node.offer.traits.capacity_retry_seconds)
    if for_a_while and not _waited_enough(inputs, node):
        return True
    return _awaits_quota(inputs, placement, node)


def _awaits_quota(inputs: PolicyInputs, placement: Placement, node: Node) -> bool:
    """Whether its group lacks only quota that will be freed. Released, it would hold its own."""
    failures = covering(placement.failures, node.offer)
    transient = [f.kind == "quota" and not is_permanent(inputs, f) for f in failures]
    return bool(transient) and all(transient)


def _waited_enough(inputs: PolicyInputs, node: Node) -> bool:
    ends = [g.ended_at or 0.0 for g in inputs.history.generations if node.id in g.nodes]
    return inputs.now - max([node.ready_at or inputs.now, *ends]) > SURVIVOR_SECONDS


def rebalance_budget(inputs: PolicyInputs, placement: Placement) -> list[Action]:
    """Replace nodes that have reserved so much of the budget that added ones would expire early.

    A node's expiry is fixed at its launch, so only releasing it frees its share.
    """
    nodes = _nodes_to_rebalance(inputs, placement)
    if not (nodes and inputs.busy):
        return [Release(node) for node in nodes]
    running = [g for g in inputs.history.open_generations if g.command == "run"]
    return [StopGeneration(g, "stop", "replacing the nodes, to share the budget") for g in running]


def _nodes_to_rebalance(inputs: PolicyInputs, placement: Placement) -> list[Node]:
    """The target pool's nodes, if a new group's TTL would be twice that of nodes added to them."""
    offer, size, now = placement.offer, inputs.sizes[-1], inputs.now
    held = placement.held.get(Pool.of(offer), []) if offer else []
    if not (offer and len(held) < size and _may_rent(inputs)):
        return []
    if not held:
        return _spot_nodes_to_give_up(inputs, offer)
    setbacks = [failure.time for failure in covering(inputs.failures, offer)]
    setbacks += [node.ended_at or now for node in inputs.history.nodes if node.lost]
    is_risky = inputs.spec.limits.deadline or any(now - at < SCARCE_SECONDS for at in setbacks)
    if is_risky and not _misses_deadline(inputs, len(held)):
        return []
    billing = {node.id for node in inputs.history.billing}
    added_ttl = budget.ttl(inputs, offer, size - len(held), billing - {node.id for node in held})
    if is_risky and added_ttl >= budget.min_ttl(inputs):
        return []
    added_ttl, work = max(added_ttl, budget.min_ttl(inputs)), inputs.history.work_left(size)
    if work and work[0] < added_ttl:
        return []
    return held if budget.ttl(inputs, offer, size, billing) > 2 * added_ttl else []


def _spot_nodes_to_give_up(inputs: PolicyInputs, offer: Offer) -> list[Node]:
    """Those that would miss the deadline, and reserve the budget that on-demand needs for it."""
    spot = [node for node in inputs.usable if node.offer.market == Market.SPOT]
    if offer.market != Market.ON_DEMAND or not _misses_deadline(inputs, len(spot)):
        return []
    if covering(launch_failures.recent(inputs), offer):  # the run might be left with no nodes
        return []
    size, billing = inputs.sizes[-1], {node.id for node in inputs.history.billing}
    leaving = billing - {node.id for node in spot}
    work, ttl = inputs.history.work_left(size), budget.ttl(inputs, offer, size, leaving)
    needed = (work[0] if work else 0.0) + budget.min_ttl(inputs)
    return spot if ttl < needed <= budget.ttl(inputs, offer, size, billing) else []


def _misses_deadline(inputs: PolicyInputs, count: int) -> bool:
    """Whether it would, if it went on with `count` nodes."""
    deadline, size = inputs.spec.limits.deadline, size_for(inputs, count)
    if not (deadline and size and (work := inputs.history.work_left(size))):
        return False
    return inputs.now + work[0] > inputs.experiment.created_at + deadline


def _may_rent(inputs: PolicyInputs) -> bool:
    return not (inputs.missing_secrets or generation_results.may_be_done(inputs))


def rent(inputs: PolicyInputs, placement: Placement) -> list[Action]:
    if _nodes_to_rebalance(inputs, placement):
        return []
    held = len(placement.held.get(placement.target, [])) if placement.target else 0
    return rent_within_limits(inputs, placement, inputs.sizes[-1] - held, inputs.sizes[0] - held)


def rent_within_limits(
    inputs: PolicyInputs, placement: Placement, count: int, fewest: int
) -> list[Action]:
    """Rent `count` nodes in the target pool, or only the `fewest` with which a trial can train.

    If the limits allow neither, release idle nodes to free their budget, or else pause.
    """
    offer, target = placement.offer, placement.target
    if offer is None or count <= 0 or not _may_rent(inputs):
        return []
    probing = _needs_capacity_probe(inputs, placement, offer)
    if probing and target in placement.held:
        return []
    leaving = {n.id for n in inputs.history.billing if not n.alive or _awaits_refund(inputs, n)}
    idle = [node for node in inputs.usable if node.id not in inputs.busy]
    elsewhere = [node for node in idle if node.pool != target]
    ttl = budget.ttl(inputs, offer, count)
    ttl_later = budget.ttl(inputs, offer, count, leaving | {node.id for node in elsewhere})
    # Nodes that are leaving still reserve their share of the budget, which is worth waiting for.
    if ttl >= max(budget.min_ttl(inputs), ttl_later / 2):
        cap = budget.price_cap(offer, inputs.spec.limits)
        size = inputs.sizes[-1] if offer.traits.batch else 1
        request = Rent(offer, float(int(inputs.now + ttl)), cap, size)
        return [request] * (1 if probing else math.ceil(count / size))
    if inputs.busy or any(size_for(inputs, len(nodes)) for nodes in placement.held.values()):
        return []
    if elsewhere or leaving:
        return [Release(node) for node in elsewhere if not _awaits_quota(inputs, placement, node)]
    if 0 < fewest < count:
        return rent_within_limits(inputs, placement, fewest, fewest)
    if idle:
        return [Release(node) for node in idle]
    timed_out = budget.time_left(inputs) < budget.min_ttl(inputs)
    reason = budget.out_of_time(inputs) if timed_out else budget.out_of_money(inputs)
    return [EndExperiment(State.PAUSED, reason)]


def _needs_capacity_probe(inputs: PolicyInputs, placement: Placement, offer: Offer) -> bool:
    """Whether to request one node first. In a shortage, that tells as much as a whole group."""
    if any(node.state != NodeState.REQUESTED for node in placement.held.get(Pool.of(offer), [])):
        return False
    errors = launch_failures.capacity_errors(inputs.failures, inputs.now)
    errors = [failure for failure in errors if failure.offer.market == offer.market]
    return len(errors) > 1 or bool(covering(errors, offer))
