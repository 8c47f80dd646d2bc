"""Everything that a decision may depend on."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from elastictrain.common.protocol import AgentStatus, GenerationStatus
from elastictrain.policy import estimates
from elastictrain.policy.deadline import ZoneHistory
from elastictrain.records import (
    Checkpoint,
    Experiment,
    Generation,
    History,
    LaunchFailure,
    Node,
    State,
    Trial,
)
from elastictrain.spec import Spec
from provisioners.types import Offer

T = TypeVar("T")


@dataclass(frozen=True)
class PolicyInputs:
    now: float
    spec: Spec
    history: History
    offers: tuple[Offer, ...] = ()  # empty until the cloud has answered
    failures: tuple[LaunchFailure, ...] = ()
    zones: Mapping[str, ZoneHistory] = field(default_factory=dict)
    statuses: Mapping[str, AgentStatus] = field(default_factory=dict)  # the latest of each node
    connected: frozenset[str] = frozenset()  # nodes that answer over SSH
    connected_at: Mapping[str, float] = field(default_factory=dict)  # when each last answered
    heard_at: Mapping[str, float] = field(default_factory=dict)  # when its last new status came
    watching_since: float = 0.0  # the supervisor has been up, awake and online since then
    listed_at: float = 0.0  # the ledger has every batch job that was in the queue then
    leftovers_at: float = -math.inf  # when an earlier supervisor's untracked machines were found
    # Generations that are over, and whose final results have been read from the bucket.
    collected: frozenset[tuple[int, int]] = frozenset()
    checkpoint_gb_per_hour: float | None = None
    seconds_between_saves: float | None = None
    last_checkpoint: Checkpoint | None = None
    missing_secrets: tuple[str, ...] = ()
    other_nodes: tuple[Node, ...] = ()  # of other experiments; loaded after a quota error

    @property
    def experiment(self) -> Experiment:
        return self.history.experiment

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.id: node for node in self.history.nodes}

    @cached_property
    def usable(self) -> list[Node]:
        return [node for node in self.history.nodes if node.usable]

    @cached_property
    def busy(self) -> dict[str, list[tuple[Generation, int]]]:
        """The nodes in open generations, each with those generations and its rank in them."""
        found: dict[str, list[tuple[Generation, int]]] = {}
        for generation in self.history.open_generations:
            for rank, node in enumerate(generation.nodes):
                found.setdefault(node, []).append((generation, rank))
        return found

    @cached_property
    def seconds_between_losses(self) -> dict[int, float]:
        """For each trial that has an open generation."""
        nodes, running = self.history.nodes, self.history.open_generations
        return {g.trial: estimates.seconds_between_losses(nodes, g) for g in running}

    @cached_property
    def active_trials(self) -> list[Trial]:
        """Those that need nodes, or still have an open generation."""
        running = {generation.trial for generation in self.history.open_generations}
        return [trial for trial in self.history.trials if trial.active or trial.number in running]

    @property
    def sizes(self) -> tuple[int, ...]:
        """The numbers of nodes that a trial may have. A search's trials must be comparable."""
        return self.spec.resources.nodes[-1:] if self.spec.search else self.spec.resources.nodes

    @property
    def holding(self) -> bool:
        """Whether `--hold` keeps the nodes of a failed experiment."""
        return self.now < (self.experiment.held_until or 0)

    @property
    def running(self) -> bool:
        return self.experiment.wanted == State.RUNNING

    def is_ready(self, node: Node) -> bool:
        status = self.current_status(node) if node.usable and node.id in self.connected else None
        return bool(status and status.phase == "ready")

    def current_status(self, node: Node) -> AgentStatus | None:
        """None while the node's status is from before the latest `resume`."""
        status, version = self.statuses.get(node.id), self.experiment.version.number
        return status if status and status.version in (0, version) else None

    def status(self, generation: Generation, node: str) -> GenerationStatus | None:
        return status_of(generation, self.statuses, node)

    def generations(self, trial: int) -> list[Generation]:
        return self._by_trial.get(trial, [])

    def once(self, decide: Callable[..., T], *generations: Generation) -> T:
        """Cache `decide(self, *generations)`, for a result that covers all nodes and each needs."""
        key = decide, *(generation.key for generation in generations)
        if key not in self._results:
            self._results[key] = decide(self, *generations)
        result: T = self._results[key]
        return result

    @cached_property
    def _results(self) -> dict[object, Any]:
        return {}

    @cached_property
    def _by_trial(self) -> dict[int, list[Generation]]:
        found: dict[int, list[Generation]] = {}
        for generation in self.history.generations:
            found.setdefault(generation.trial, []).append(generation)
        return found


def status_of(
    generation: Generation, statuses: Mapping[str, AgentStatus], node: str
) -> GenerationStatus | None:
    """What a node last reported about a generation."""
    found = statuses[node].generations if node in statuses else ()
    return next((one for one in found if (one.trial, one.generation) == generation.key), None)
