"""Bring what generations have done, and what they left in the bucket, into the ledger."""

import math
from dataclasses import dataclass, field
from functools import partial

from elastictrain import protocol
from elastictrain.ledger import metrics
from elastictrain.policy import search, verdicts
from elastictrain.policy.world import World
from elastictrain.protocol import Progress, Report
from elastictrain.records import Checkpoint, Generation, Trial
from elastictrain.storage import commits, layout
from elastictrain.storage.commits import Commit, Manifest
from elastictrain.storage.journal import Reader
from elastictrain.supervisor.context import Context
from elastictrain.supervisor.witness import Witness

METRICS_SECONDS = 3.0
SEARCH_SECONDS = 1.0  # a trial that is to be stopped early bills until then
RETRY_SECONDS = 2.0
# An unreadable bucket must not keep nodes rented, so a generation is then judged without it.
FAILURES_TO_BEAR = 5


@dataclass
class Haul:
    manifests: list[Manifest]
    metrics: list[Progress]
    reports: dict[str, Report] = field(default_factory=dict)


@dataclass
class Cursor:
    metrics: Reader
    committed: int | None = None
    failures: int = 0
    # How many values of the metric the trial has at most. None: its series is yet to be read.
    values: int | None = None


class Collecting:
    def __init__(self, context: Context, witness: Witness) -> None:
        self._context, self._witness = context, witness
        self._cursors: dict[tuple[int, int], Cursor] = {}
        self.collected: set[tuple[int, int]] = set()

    def record(self, world: World) -> None:
        for generation in world.history.open_generations:
            self._record(world, generation)

    def tend(self, world: World) -> None:
        context = self._context
        live = {(g.trial, g.number): g for g in world.history.open_generations}
        self._cursors = {key: cursor for key, cursor in self._cursors.items() if key in live}
        for key, generation in live.items():
            if not (cursor := self._cursors.get(key)):
                cursor = self._cursors[key] = Cursor(self._reader(generation))
            report = world.report(generation, generation.nodes[0])
            over = verdicts.is_over(world, generation)
            if over or (report and report.committed != cursor.committed):
                pause = RETRY_SECONDS if cursor.failures else 0.0
            elif report and (report.steps or world.spec.metric):
                pause = SEARCH_SECONDS if world.spec.search else METRICS_SECONDS
            else:
                continue
            if key not in self.collected and context.due(("collect", key), pause):
                trial = world.history.trials[generation.trial]
                last = context.ledger.last_checkpoint(trial)
                unheard = [n for n, end in verdicts.endings(world, generation).items() if not end]
                fetch = partial(
                    self._fetch, generation, cursor, last.number if last else 0, unheard * over
                )
                committed = report.committed if report else None
                done = partial(self._store, world, generation, over, committed)
                context.calls.start(("collect", key), fetch, done)

    def _reader(self, generation: Generation) -> Reader:
        return Reader(self._context.bucket, layout.metrics(generation.trial, generation.number))

    def _record(self, world: World, generation: Generation) -> None:
        context = self._context
        reports = [world.report(generation, node) for node in generation.nodes]
        warnings = tuple(dict.fromkeys(w for report in reports if report for w in report.warnings))
        for warning in warnings:
            if warning not in generation.warnings:
                context.say(warning, loud=True)
                generation = context.ledger.change(
                    generation, warnings=(*generation.warnings, warning)
                )
        if not (report := reports[0]):
            return
        if report.started_at and not generation.started_at and report.restored:
            context.say(f"Resuming from checkpoint {report.restored}")
        if report.steps and not generation.steps:
            context.ledger.forget_metrics_after(generation, report.steps.first)
            if cursor := self._cursors.get((generation.trial, generation.number)):
                cursor.values = None
        context.ledger.refresh(
            generation,
            restored=report.restored,
            started_at=report.started_at,
            steps=report.steps,
            save_seconds=report.save_seconds,
        )
        if report.steps:
            context.ledger.refresh(world.history.trials[generation.trial], step=report.steps.last)

    def _fetch(
        self, generation: Generation, cursor: Cursor, after: int, unheard: list[str]
    ) -> Haul:
        """Runs in the background."""
        bucket = self._context.bucket
        haul = Haul(commits.since(bucket, generation.trial, after), [])
        for node in unheard:
            if report := bucket.read(layout.heartbeat(node), Report):
                haul.reports[node] = report
        for lines in cursor.metrics.news().values():
            haul.metrics += [protocol.decode(line, Progress) for line in lines]
        return haul

    def _store(
        self,
        world: World,
        generation: Generation,
        over: bool,
        committed: int | None,
        haul: Haul | Exception,
    ) -> None:
        context, key = self._context, (generation.trial, generation.number)
        context.note("bucket", haul)
        cursor = self._cursors[key]
        if isinstance(haul, Exception):
            cursor.failures += 1
            cursor.metrics = self._reader(generation)  # the old one may be past unstored lines
            # With all its nodes gone, waiting is free, and the bucket may say that it succeeded.
            costly = not world.running or any(world.nodes[n].alive for n in generation.nodes)
            if over and costly and cursor.failures >= FAILURES_TO_BEAR:
                self.collected.add(key)
            return
        for node, report in haul.reports.items():
            self._witness.hear(node, report)
        trial = world.history.trials[generation.trial]
        with context.ledger.transaction():
            self._store_commits(world, generation, haul.manifests)
            context.ledger.add_metrics(generation, haul.metrics)
            if over and cursor.values is not None:
                cursor.values = None  # some may have been replaced by steps that were done again
                self._score(world, trial, cursor, haul.metrics)
            elif haul.metrics:
                self._score(world, trial, cursor, haul.metrics)
        cursor.committed, cursor.failures = committed, 0
        if over:
            self.collected.add(key)

    def _score(self, world: World, trial: Trial, cursor: Cursor, news: list[Progress]) -> None:
        """A series may be millions long, so it is read whole only when it must be."""
        ledger = self._context.ledger
        if not (metric := world.spec.metric):
            return
        values = [report.metrics[metric.name] for report in news if metric.name in report.metrics]
        if cursor.values is None:
            best = ledger.best_metric(trial, metric.name, metric.goal)
        else:
            finite = [v for v in (trial.metric, *values) if v is not None and math.isfinite(v)]
            best = (min if metric.goal == "min" else max)(finite, default=None)
        ledger.change(trial, metric=best)
        if metric.regex and news:
            ledger.change(trial, step=news[-1].step)
        count = (cursor.values or 0) + len(values)
        next_rung = search.REDUCTION ** len(trial.rungs)
        if world.spec.search and (cursor.values is None or count >= next_rung):
            series = list(metrics.points(ledger, trial, metric.name))
            # A result stands, so that a report repeated after a resume counts once.
            ledger.change(trial, rungs=trial.rungs + search.rungs(series)[len(trial.rungs) :])
            count = len(series)
        cursor.values = count

    def _store_commits(self, world: World, generation: Generation, found: list[Manifest]) -> None:
        ledger, trial = self._context.ledger, world.history.trials[generation.trial]
        # A plain script's steps only count its reports, which may be further apart than its saves.
        by_depth = bool(world.spec.metric and world.spec.metric.regex)
        for manifest in found:
            if not (commit := manifest.commit):
                continue
            ledger.add(checkpoint_of(trial.experiment, trial.number, manifest, commit))
            if manifest.generation == generation.number:
                reached = commit.depth if by_depth or commit.step is None else commit.step
                ledger.change(generation, reached=reached)
                ledger.refresh(trial, restore=None)


def checkpoint_of(experiment: str, trial: int, manifest: Manifest, commit: Commit) -> Checkpoint:
    size = sum(file.size for file in manifest.files)
    place = experiment, trial, commit.number, manifest.generation
    return Checkpoint(*place, manifest.time, size, commit.step, commit.metric)
