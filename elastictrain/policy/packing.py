"""Pack a search's trials onto free GPUs, on no more nodes than they need."""

import math
from collections import Counter

from elastictrain.policy import launch_failures, scaling, scheduling
from elastictrain.policy.actions import Action, Release
from elastictrain.policy.inputs import PolicyInputs
from elastictrain.policy.launch_failures import covering
from elastictrain.policy.placement import Placement
from elastictrain.records import Node, TrialState
from elastictrain.spec import Spec
from provisioners.types import Offer


def slots(spec: Spec, offer: Offer) -> int:
    """How many trials share a node."""
    if spec.resources.procs_per_node is None:
        return 1
    return max(1, offer.gpu_count // scheduling.procs(spec, offer))


def start(inputs: PolicyInputs, placement: Placement) -> list[Action]:
    trial = next((t for t in inputs.history.trials if t.state == TrialState.PENDING), None)
    taken = {(node, g.slot) for g in inputs.history.open_generations for node in g.nodes}
    load, size = Counter(node for node, _ in taken), inputs.sizes[-1]
    options = []
    for nodes in placement.held.values():
        # The fullest nodes first, so that others become idle and can be released.
        ready = sorted(filter(inputs.is_ready, nodes), key=lambda node: -load[node.id])
        for slot in range(slots(inputs.spec, nodes[0].offer)):
            free = [node for node in ready if (node.id, slot) not in taken][:size]
            if len(free) == size and scheduling.free_ports(inputs, free[0]):
                options.append((free, slot))
    if trial is None or not options:
        return []
    nodes, slot = max(options, key=lambda option: sum(load[node.id] for node in option[0]))
    return [scheduling.new_generation(inputs, trial, nodes, slot)]


def _capacity(inputs: PolicyInputs, nodes: list[Node]) -> int:
    """How many trials the nodes of one pool hold."""
    return len(nodes) // inputs.sizes[-1] * slots(inputs.spec, nodes[0].offer) if nodes else 0


def _idle(inputs: PolicyInputs, nodes: list[Node]) -> list[Node]:
    """Those furthest from training come first, or new nodes could keep displacing older ones."""
    idle = [node for node in nodes if node.id not in inputs.busy]
    return sorted(idle, key=lambda n: (bool(n.ready_at), bool(n.machine), -n.requested_at))


def release_spare(inputs: PolicyInputs, placement: Placement) -> list[Action]:
    capacity = sum(_capacity(inputs, nodes) for nodes in placement.held.values())
    size = inputs.sizes[-1]
    idle = {pool: _idle(inputs, nodes) for pool, nodes in placement.held.items()}
    for pool in sorted(idle, key=lambda pool: all(node.ready_at for node in idle[pool])):
        nodes = placement.held[pool]
        if partial := idle[pool][: len(nodes) % size]:
            if _awaits_quota(inputs, placement, partial[0]):
                continue
            if pool != placement.target or capacity >= len(inputs.active_trials):
                return [scaling.release(inputs, placement, node) for node in partial]
            if covering(placement.failures, partial[0].offer):
                spare = [n for n in partial if not scaling.should_keep(inputs, placement, n)]
                return [scaling.release(inputs, placement, node) for node in spare]
        has_spare = capacity - len(inputs.active_trials) >= slots(inputs.spec, nodes[0].offer)
        if has_spare and len(idle[pool]) >= size:
            return [Release(node) for node in idle[pool][:size]]
    return []


def _awaits_quota(inputs: PolicyInputs, placement: Placement, node: Node) -> bool:
    """Whether its group lacks quota that may be freed, and no other nodes have been rented instead.

    Released, it would hold quota itself, so no later quota error would count as permanent.
    """
    failures = covering(launch_failures.recent(inputs), node.offer)
    since = [failure for failure in failures if failure.time >= node.requested_at]
    last = max(since, key=lambda failure: failure.time, default=None)
    if not last or last.kind != "quota" or launch_failures.is_permanent(inputs, last):
        return False
    rented = ([one for one in nodes if one.machine] for nodes in placement.held.values())
    return sum(_capacity(inputs, nodes) for nodes in rented) < len(inputs.active_trials)


def rent(inputs: PolicyInputs, placement: Placement) -> list[Action]:
    if not (placement.offer and placement.target):
        return []
    # A node under notice counts until it is released, so that the nodes never exceed `parallel`.
    alive = [node for node in inputs.history.nodes if node.alive]
    pools = {node.pool for node in alive}
    capacity = sum(_capacity(inputs, [n for n in alive if n.pool == pool]) for pool in pools)
    groups = math.ceil((len(inputs.active_trials) - capacity) / slots(inputs.spec, placement.offer))
    size = inputs.sizes[-1]
    partial = sum(node.pool == placement.target for node in alive) % size
    return scaling.rent_within_limits(inputs, placement, groups * size - partial, size - partial)
