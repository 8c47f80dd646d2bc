"""Record the progress, warnings, checkpoints and metrics of open generations in the ledger."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from elastictrain.common.protocol import (
    TRYING_AGAIN,
    AgentStatus,
    GenerationStatus,
    Outcome,
    Progress,
)
from elastictrain.ledger import metrics
from elastictrain.policy import generation_results, search
from elastictrain.policy.inputs import PolicyInputs, status_of
from elastictrain.records import Generation, GenerationResult, History, Trial
from elastictrain.spec import Spec
from elastictrain.storage import layout, log_segments, results
from elastictrain.supervisor import ingest
from elastictrain.supervisor.agent_monitor import AgentMonitor
from elastictrain.supervisor.context import Context

METRICS_SECONDS = 3.0
SEARCH_SECONDS = 1.0  # a trial that is to be stopped early bills until then
RETRY_SECONDS = 2.0
# An unreadable bucket must not keep nodes rented, so a generation is then closed without it.
MAX_READ_FAILURES = 5
STARTUP_SECONDS = 60.0
NOTHING_SAVED = (
    "NOTHING WAS SAVED: the job left no checkpoint, and no file in its workdir. Whatever it wrote "
    "elsewhere goes with its node."
)

_FROM_THE_START = "The script starts from the beginning."


class Fetched(NamedTuple):
    results: ingest.Results
    heartbeats: dict[str, AgentStatus | None]  # of nodes that have not reported an exit
    nothing_saved: bool


@dataclass
class Cursor:
    """How far one generation's results have been read."""

    reader: ingest.ResultReader
    committed: int | None = None
    failures: int = 0
    values: int | None = None  # at most so many of the metric; None: the series must be read


class ResultCollector:
    def __init__(self, context: Context, monitor: AgentMonitor) -> None:
        self._context, self._monitor = context, monitor
        self._cursors: dict[tuple[int, int], Cursor] = {}
        self.collected: set[tuple[int, int]] = set()  # generations that are over and fully read

    def record_statuses(self) -> None:
        """Write what the agents report of each open generation."""
        ledger = self._context.ledger
        for generation in ledger.open_generations(self._context.experiment_id):
            statuses = [status_of(generation, self._monitor.statuses, n) for n in generation.nodes]
            for warning in dict.fromkeys(w for one in statuses if one for w in one.warnings):
                generation = self._warn(generation, warning)
            if not (status := statuses[0]) or _is_behind(status, generation):
                continue
            trial = ledger.trial(generation)
            if status.started_at and not generation.started_at:
                self._announce_start(trial, generation, status)
            if status.steps and not generation.steps:
                ledger.delete_metrics_after(generation, status.steps.first)
                if cursor := self._cursors.get(generation.key):
                    cursor.values = None
                if status.restored and status.steps.first == 0:
                    self._announce_step_0(trial)
            ledger.refresh(
                generation,
                restored=status.restored,
                started_at=status.started_at,
                steps=status.steps,
                save_seconds=status.save_seconds,
            )
            if status.steps:
                ledger.refresh(trial, step=status.steps.last)

    def poll(self, inputs: PolicyInputs) -> None:
        """Start reading the bucket for each open generation that may have new results."""
        context, live = self._context, {g.key: g for g in inputs.history.open_generations}
        self._cursors = {
            key: self._cursors.get(key) or Cursor(ingest.ResultReader(context.bucket))
            for key in live
        }
        self.collected &= live.keys()
        for key, generation in live.items():
            cursor, status = self._cursors[key], inputs.status(generation, generation.nodes[0])
            over = generation_results.is_over(inputs, generation)
            if over or (status and status.committed != cursor.committed):
                pause = RETRY_SECONDS if cursor.failures else 0.0
            elif status and status.started_at and (status.steps or inputs.spec.metric):
                usual = log_segments.pause(inputs.now - generation.began_at, METRICS_SECONDS)
                pause = SEARCH_SECONDS if inputs.spec.search else usual
            else:
                continue
            if key not in self.collected and context.due(("collect", key), pause):
                last = context.ledger.last_checkpoint(inputs.history.trials[generation.trial])
                exits = generation_results.exits(inputs, generation)
                lost = [node for node in exits if over and not exits[node]]
                # A search need not save files: its result is the metrics.
                check_saved = over and not last and not inputs.spec.search
                after = last.number if last else 0
                fetch = partial(self._fetch, generation, cursor, after, lost, check_saved)
                committed = status.committed if status else None
                done = partial(self._store, inputs, generation, over, committed)
                context.calls.start(("collect", key), fetch, done)

    def _warn(self, generation: Generation, warning: str) -> Generation:
        """Add a warning to the generation. It becomes an event once for each `resume`."""
        outage = [w for w in (warning, *generation.warnings) if w.startswith(TRYING_AGAIN)]
        if warning in generation.warnings or (
            warning in outage and outage[1:]
        ):  # each node's differs
            return generation
        if not any(warning in g.warnings for g in self._context.history().since_resume):
            self._context.add_event(warning, important=True)
        return self._context.ledger.change(generation, warnings=(*generation.warnings, warning))

    def _announce_start(self, trial: Trial, started: Generation, status: GenerationStatus) -> None:
        history, add_event = self._context.history(), self._context.add_event
        whose = _for_trial(history, trial)
        own = [g for g in history.generations if g.trial == trial.number]
        if status.steps and status.steps.in_place:
            add_event(f"The running processes go on from step {status.steps.first:,}")
        elif status.restored is not None:
            source = " from `checkpoint.from`" * (not status.restored)
            add_event(f"Restored {status.restored_name or 'the last checkpoint'}{source}{whose}")
        elif trial.restore == 0:
            add_event("Starting without a checkpoint")
        elif self._context.ledger.has_checkpoint_before(started):
            self._warn(started, f"No checkpoint could be restored{whose}. {_FROM_THE_START}")
        elif any(map(_lost_work, own)):
            add_event(f"No checkpoint had been saved{whose}. {_FROM_THE_START}", important=True)

    def _announce_unseen_start(self, trial: Trial, number: int) -> None:
        """Report lost work if a generation that made a first checkpoint never told of its start."""
        history = self._context.history()
        own = {g.number: g for g in history.generations if g.trial == trial.number}
        if number not in own or own[number].started_at:
            return
        status = status_of(own[number], self._monitor.statuses, own[number].nodes[0])
        if status and status.started_at and not own[number].result:
            return  # the next pass announces it
        if any(_lost_work(g) for g in own.values() if g.number < number):
            text = f"Generation {number} started from the beginning, with no checkpoint saved"
            self._context.add_event(f"{text}{_for_trial(history, trial)}.", important=True)

    def _announce_step_0(self, trial: Trial) -> None:
        """Report lost work if the restored checkpoint was saved before the first step."""
        history = self._context.history()
        lost = [g for g in history.generations if g.trial == trial.number and _lost_work(g)]
        if any(g.result != GenerationResult.STOPPED or not g.steps or g.steps.last for g in lost):
            text = f"No step had been saved{_for_trial(history, trial)}. {_FROM_THE_START}"
            self._context.add_event(text, important=True)

    def _fetch(
        self, generation: Generation, cursor: Cursor, after: int, lost: list[str], check_saved: bool
    ) -> Fetched:
        """Runs in the background."""
        bucket, trial = self._context.bucket, generation.trial
        heartbeats = {node: bucket.read(layout.heartbeat(node), AgentStatus) for node in lost}
        found = cursor.reader.read(generation.experiment, {trial: after}, [generation])
        check_saved &= not any(manifest.commit for manifest in found.manifests[trial])
        return Fetched(found, heartbeats, check_saved and not results.find(bucket, trial).files)

    def _store(
        self,
        inputs: PolicyInputs,
        generation: Generation,
        over: bool,
        committed: int | None,
        fetched: Fetched | Exception,
    ) -> None:
        context, ledger, cursor = self._context, self._context.ledger, self._cursors[generation.key]
        context.set_problem("bucket", fetched)
        if isinstance(fetched, Exception):
            cursor.failures += 1
            cursor.reader = ingest.ResultReader(context.bucket)
            # With all its nodes gone, waiting is free, and the bucket may say that it succeeded.
            costly = not inputs.running or any(inputs.nodes[n].alive for n in generation.nodes)
            if over and costly and cursor.failures >= MAX_READ_FAILURES:
                self.collected.add(generation.key)
                if committed and generation.reached is None:
                    # A lower bound, by which a resume knows that there must be a checkpoint.
                    first = generation.steps.first if generation.steps else 0
                    ledger.change(generation, reached=first)
            return
        for node, heartbeat in fetched.heartbeats.items():
            self._monitor.update_status(node, heartbeat)
        trial, spec = inputs.history.trials[generation.trial], inputs.spec
        [(_, reports)] = fetched.results.metrics
        # A plain script's steps only count its reports, which may be further apart than its saves.
        by_depth = bool(spec.metric and spec.metric.regex)
        with ledger.transaction():
            ingest.store(ledger, fetched.results)
            for manifest in fetched.results.manifests[trial.number]:
                if (commit := manifest.commit) and manifest.generation == generation.number:
                    reached = commit.depth if by_depth or commit.step is None else commit.step
                    ledger.change(generation, reached=reached)
                    ledger.refresh(trial, restore=None)
                if commit and commit.depth == 1 and not commit.replaces:
                    self._announce_unseen_start(trial, manifest.generation)
            if fetched.nothing_saved and _user_script_succeeded(inputs, generation, fetched):
                self._warn(ledger.open_generations(generation.experiment)[-1], NOTHING_SAVED)
            # A plain script shows how far it went back only by what it prints.
            may_redo = by_depth and not generation.steps and generation.number > 1
            if may_redo:
                ingest.delete_rolled_back(ledger, generation)
            if over or may_redo:
                cursor.values = None  # some may have been replaced by steps that were done again
            if reports or cursor.values is None:
                self._update_score(spec, trial, cursor, reports)
        cursor.committed, cursor.failures = committed, 0
        if over:
            self.collected.add(generation.key)

    def _update_score(self, spec: Spec, trial: Trial, cursor: Cursor, new: list[Progress]) -> None:
        """Update the trial's best metric and rungs, reading the whole series only if necessary."""
        ledger = self._context.ledger
        if not (metric := spec.metric):
            return
        values = [report.metrics[metric.name] for report in new if metric.name in report.metrics]
        if cursor.values is None:
            best = ledger.best_metric(trial, metric.name, metric.goal)
        else:
            finite = [v for v in (trial.metric, *values) if v is not None and math.isfinite(v)]
            best = (min if metric.goal == "min" else max)(finite, default=None)
        ledger.change(trial, metric=best)
        if metric.regex and new:
            ledger.change(trial, step=new[-1].step)
        count = (cursor.values or 0) + len(values)
        next_rung = search.REDUCTION ** len(trial.rungs)
        if spec.search and (cursor.values is None or count >= next_rung):
            series = list(metrics.points(ledger, trial, metric.name))
            # Recorded rungs never change, so a report that is repeated after a resume counts once.
            ledger.change(trial, rungs=trial.rungs + search.rungs(series)[len(trial.rungs) :])
            count = len(series)
        cursor.values = count


def _is_behind(status: GenerationStatus, generation: Generation) -> bool:
    """Whether the ledger knows more, as after a restart of the supervisor or of the agent.

    A new supervisor first reads the heartbeat, which is some seconds old.
    """

    def progress(one: GenerationStatus | Generation) -> tuple[bool, bool, float]:
        return bool(one.started_at), bool(one.steps), (one.steps and one.steps.last_at) or 0.0

    return progress(status) < progress(generation)


def _for_trial(history: History, trial: Trial) -> str:
    return f" for trial {trial.number}" * bool(history.experiment.settings["search"])


def _lost_work(generation: Generation) -> bool:
    """Whether it had work to lose. A script that crashes as it starts has none."""
    if not (generation.started_at and generation.ended_at):
        return generation.result == GenerationResult.PREEMPTED  # it may have trained unseen
    return generation.interrupted or generation.ended_at - generation.started_at >= STARTUP_SECONDS


def _user_script_succeeded(inputs: PolicyInputs, generation: Generation, fetched: Fetched) -> bool:
    if inputs.spec.run[0] == "-m" and inputs.spec.run[1].startswith("elastictrain."):
        return False
    exits = [*generation_results.exits(inputs, generation).values()]
    exits += [g.exit_info for one in fetched.heartbeats.values() if one for g in one.generations]
    return {one.outcome for one in exits if one} == {Outcome.SUCCEEDED}
