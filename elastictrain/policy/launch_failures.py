"""Decide which launch failures are transient, and when to retry."""

from collections.abc import Iterable, Sequence

from elastictrain.policy.inputs import PolicyInputs
from elastictrain.records import KnownReason, LaunchFailure, Node, Pool, TerminationReason
from provisioners.errors import Scope
from provisioners.types import Offer

FIRST_PAUSE = 15.0
LONGEST_PAUSE = 180.0
PAID_PAUSE = 600.0  # after a try that rented some nodes, but too few to use
PERMANENT_PAUSE = 1800.0
QUOTA_PAUSE = 30.0  # while a node that has ended may still hold the quota
# EC2 takes about five minutes to shut a GPU instance down, and frees its quota some time later.
QUOTA_HELD_SECONDS = 600.0
TRIES = 8  # about 13 minutes, after which any other error of a run that has trained is permanent
RECENT_SECONDS = 900.0


def covering(failures: Iterable[LaunchFailure], offer: Offer) -> list[LaunchFailure]:
    """The failures whose scope includes this offer."""
    return [failure for failure in failures if _covers(failure, offer)]


def _covers(failure: LaunchFailure, offer: Offer) -> bool:
    failed = failure.offer
    match failure.scope:
        case Scope.POOL:
            return Pool.of(failed) == Pool.of(offer)
        case Scope.MARKET:
            same_type = failed.instance_type == offer.instance_type
            return same_type and (failed.region, failed.market) == (offer.region, offer.market)
        case Scope.REGION:
            return failed.region == offer.region
        case Scope.CLOUD:
            return True


def in_force(inputs: PolicyInputs) -> list[LaunchFailure]:
    """The failures after which it is too soon to retry."""
    return [f for f in recent(inputs, PERMANENT_PAUSE) if inputs.now - f.time < _pause(inputs, f)]


def recent(inputs: PolicyInputs, seconds: float = RECENT_SECONDS) -> list[LaunchFailure]:
    """The failures of the last `seconds`, but none from before the last `resume`."""
    since = inputs.experiment.resumed_at
    return [f for f in inputs.failures if f.time >= since and inputs.now - f.time < seconds]


def capacity_errors(failures: Sequence[LaunchFailure], now: float) -> list[LaunchFailure]:
    """The recent failures for insufficient capacity, whether or not it is time to retry."""
    return [f for f in failures if f.kind == "capacity" and now - f.time < RECENT_SECONDS]


def is_permanent(inputs: PolicyInputs, failure: LaunchFailure) -> bool:
    """Whether waiting would not help, so that the user has to change something."""
    if failure.kind == "quota":
        held_by_leftovers = failure.time < inputs.leftovers_at + QUOTA_HELD_SECONDS
        return not (held_by_leftovers or _holders(inputs, failure))
    retry_anyway = inputs.history.since_resume and failure.count < TRIES
    return failure.kind != "capacity" and not retry_anyway


def quota_holders(failure: LaunchFailure, nodes: Iterable[Node], resumed_at: float) -> list[Node]:
    """The nodes that have ended or soon will, and may have caused a quota error.

    One that was released because the quota is too small is left out, or retries would never
    end. It counts after a resume, since the quota may have been raised, and if incomplete groups
    in several pools shared the quota, since it may still cover one whole group.
    """
    sharing = [
        node
        for node in nodes
        if node.machine
        and node.requested_at <= failure.time
        and (not node.ended_at or failure.time < _gone_at(node) + QUOTA_HELD_SECONDS)
        and _shares_quota(failure, node.offer)
    ]
    since_resume = [node for node in sharing if node.requested_at >= resumed_at]
    own = [node for node in since_resume if node.experiment == failure.experiment]
    short = [node for node in own if node.detail == (KnownReason.SHORT_OF_QUOTA,)]
    waiting = [node for node in own if node.usable and node.rank is None]
    split = len({node.pool for node in (*short, *waiting)}) > 1
    return [node for node in sharing if not node.usable and (split or node not in short)]


def _pause(inputs: PolicyInputs, failure: LaunchFailure) -> float:
    if is_permanent(inputs, failure):
        return PERMANENT_PAUSE
    pause: float = min(FIRST_PAUSE * 2 ** min(failure.count - 1, 10), LONGEST_PAUSE)
    if failure.kind == "quota":
        freed = any(n.ended_at and _gone_at(n) > failure.time for n in _holders(inputs, failure))
        return 0.0 if freed else min(pause, QUOTA_PAUSE)
    if fixed := failure.offer.traits.capacity_retry_seconds:
        return fixed
    wasted = any(
        node.pool == Pool.of(failure.offer)
        and node.end_reason == TerminationReason.RELEASED
        and node.rank is None
        and node.requested_at > failure.time - LONGEST_PAUSE
        for node in inputs.history.nodes
    )
    return PAID_PAUSE if wasted else pause


def _holders(inputs: PolicyInputs, failure: LaunchFailure) -> list[Node]:
    nodes = *inputs.history.nodes, *inputs.other_nodes
    return quota_holders(failure, nodes, inputs.experiment.resumed_at)


def _gone_at(node: Node) -> float:
    return node.gone_at or node.ended_at or 0.0


def _shares_quota(failure: LaunchFailure, offer: Offer) -> bool:
    """A market's quota is for a whole family of types."""
    failed = failure.offer
    same_market = (failed.region, failed.market) == (offer.region, offer.market)
    return failed.cloud == offer.cloud and (same_market or _covers(failure, offer))
