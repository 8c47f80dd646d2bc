"""How a generation ended, and what that means for its trial."""

from collections.abc import Sequence
from dataclasses import replace

from elastictrain.common.protocol import AGENT_RESTARTED, ExitInfo, Outcome
from elastictrain.policy import gpu_faults, survivors
from elastictrain.policy.actions import Action, CloseGeneration, Release, StopGeneration
from elastictrain.policy.inputs import PolicyInputs
from elastictrain.records import (
    Generation,
    GenerationResult,
    KnownReason,
    TerminationReason,
    TrialState,
)

# A plain script that ignores its checkpoint looks as if it made progress before every crash.
CRASHES_DESPITE_PROGRESS = 10


def exits(inputs: PolicyInputs, generation: Generation) -> dict[str, ExitInfo | None]:
    statuses = {node: inputs.status(generation, node) for node in generation.nodes}
    return {node: status.exit_info if status else None for node, status in statuses.items()}


def is_over(inputs: PolicyInputs, generation: Generation) -> bool:
    found = exits(inputs, generation)
    return all(found[node] or not inputs.nodes[node].alive for node in generation.nodes)


def may_be_done(inputs: PolicyInputs) -> bool:
    """Whether a trial may have finished, so that nodes which have left need no replacement."""
    for generation in inputs.history.open_generations:
        outcomes = [one.outcome for one in exits(inputs, generation).values() if one]
        if Outcome.SUCCEEDED in outcomes or is_over(inputs, generation):
            return True
    return False


def review(inputs: PolicyInputs) -> list[Action]:
    """Close the generations that are over, and stop those that have lost a node."""
    actions: list[Action] = []
    for generation in inputs.history.open_generations:
        found = exits(inputs, generation)
        lost = [node for node, one in found.items() if not (one or inputs.nodes[node].alive)]
        faults = gpu_faults.to_replace(inputs, found)
        if broken := [inputs.nodes[node] for node in faults if inputs.nodes[node].alive]:
            reason = TerminationReason.SILENT  # 0.1.0 could not read a new reason for this
            actions += [Release(node, reason, (faults[node.id].reason,)) for node in broken]
        elif generation.key in inputs.collected:
            actions.append(_close(inputs, generation, [e for e in found.values() if e], lost))
        elif silent := survivors.release_silent(inputs, generation):
            actions += silent
        elif lost and generation.command != "kill" and not is_over(inputs, generation):
            if not survivors.may_save(inputs, generation):
                actions.append(StopGeneration(generation, "kill", f"{lost[0]} is gone"))
            elif generation.command == "run":
                actions.append(StopGeneration(generation, "stop", f"{lost[0]} is gone"))
    return actions


def _close(
    inputs: PolicyInputs, generation: Generation, found: list[ExitInfo], lost: list[str]
) -> CloseGeneration:
    result, error = _result(found, lost, generation.command)
    faults = gpu_faults.to_replace(inputs, exits(inputs, generation))
    if faults and result not in (GenerationResult.DAMAGED, GenerationResult.FAILED):
        result, error = GenerationResult.PREEMPTED, next(iter(faults.values()))
    crashed = any(one.outcome == Outcome.CRASHED and not one.secondary for one in found)
    unexplained = result in (GenerationResult.CRASHED, GenerationResult.STOPPED) and not crashed
    if unexplained and survivors.reported_silent(inputs, generation):
        generation = replace(generation, reason=KnownReason.FALSE_ALARM)
        result, error = GenerationResult.STOPPED, None
    times = [one.time for one in found]
    gone = [inputs.nodes[node] for node in lost]
    times += [n.ended_at or n.gone_at or inputs.now for n in gone]
    ended_at = max(generation.began_at, min(inputs.now, max(times, default=inputs.now)))
    reason, tail = (error.reason, error.tail) if error else (generation.reason, ())
    closed = replace(generation, result=result, ended_at=ended_at, reason=reason or None, tail=tail)
    so_far = [*inputs.generations(generation.trial)[:-1], closed]
    crashes = crashes_in_a_row(so_far, inputs.experiment.resumed_at)
    state = TrialState.PENDING
    if inputs.history.trials[generation.trial].state == TrialState.STOPPED:
        state = TrialState.STOPPED
    elif result == GenerationResult.SUCCEEDED:
        state = TrialState.SUCCEEDED
    elif (
        result == GenerationResult.FAILED
        or crashes > inputs.spec.limits.max_restarts
        or (inputs.spec.search and has_nothing_to_restore(closed))
    ):
        state = TrialState.FAILED
    return CloseGeneration(closed, state)


def _result(
    found: list[ExitInfo], lost: list[str], command: str
) -> tuple[GenerationResult, ExitInfo | None]:
    def first(outcome: Outcome) -> ExitInfo | None:
        matching = [one for one in found if one.outcome == outcome]
        return min(matching, key=lambda one: (one.secondary, one.time), default=None)

    if damaged := first(Outcome.DAMAGED):
        return GenerationResult.DAMAGED, damaged
    if failed := first(Outcome.FAILED):
        return GenerationResult.FAILED, failed
    # A worker that fails because its peer vanished is no crash.
    if lost:
        return GenerationResult.PREEMPTED, None
    if all(one.outcome == Outcome.SUCCEEDED for one in found):
        return GenerationResult.SUCCEEDED, None
    if first(Outcome.STOPPED) or command != "run":
        return GenerationResult.STOPPED, None
    # A new agent reports its restart late, when the other nodes may have failed because of it.
    restarted = next((one for one in found if one.reason == AGENT_RESTARTED), None)
    return GenerationResult.CRASHED, restarted or first(Outcome.CRASHED)


def crashes_in_a_row(generations: Sequence[Generation], since: float) -> int:
    """Count the crashes since the trial last got further than before. Preemptions never count."""
    furthest, count, despite_progress = -1, 0, 0
    for generation in (g for g in generations if g.began_at >= since):
        crashed = generation.result == GenerationResult.CRASHED
        if generation.reached is not None and generation.reached > furthest:
            furthest = generation.reached
            despite_progress = despite_progress + 1 if crashed and generation.steps is None else 0
            if despite_progress < CRASHES_DESPITE_PROGRESS:
                count = 0
        count += crashed
    return count


def suspect(inputs: PolicyInputs, trial: int) -> int | None:
    """The commit to skip, if resuming from it has just crashed before any progress.

    Only once for each commit: if the one before crashes too, the fault is the script's.
    """
    recent = [g for g in inputs.history.since_resume if g.trial == trial]
    if not recent or (last := recent[-1]).reached is not None:
        return None
    stepped = last.steps is not None and last.steps.last > last.steps.first
    if stepped or last.result != GenerationResult.CRASHED or last.reason == AGENT_RESTARTED:
        return last.suspect  # the commit before has not failed, and has no successor yet
    tried = last.suspect is not None or any(g.suspect == last.restored for g in recent)
    return None if tried else last.restored


def damaged(inputs: PolicyInputs, trial: int) -> tuple[int, ...]:
    """The commits found damaged since the last `resume`. Earlier ones may have been repaired."""
    found = [g for g in inputs.generations(trial) if g.result == GenerationResult.DAMAGED]
    since = inputs.experiment.resumed_at
    return tuple(g.restored for g in found if g.restored and g.began_at >= since)


def has_nothing_to_restore(generation: Generation) -> bool:
    """Whether it found no earlier commit to fall back on."""
    return generation.result == GenerationResult.DAMAGED and not generation.restored
