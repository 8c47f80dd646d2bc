"""A generation on its nodes. Its script is arithmetic; its commits use the real `ManifestLog`."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from elastictrain.agent.checkpoint import survivor
from elastictrain.agent.generation.kept_ranks import group_of
from elastictrain.common import protocol
from elastictrain.common.protocol import (
    ExitInfo,
    GenerationStatus,
    Outcome,
    Progress,
    Seat,
    Steps,
    Waiting,
)
from elastictrain.storage import layout
from elastictrain.storage.bucket import BucketError
from elastictrain.storage.checkpoints import ManifestLog, StoredFile, Superseded
from elastictrain.storage.coordination import FINAL_SAVE
from elastictrain.storage.log_segments import SegmentWriter
from tests.simulation.bucket import SAVED_ALONE, SimulatedBucket
from tests.simulation.clock import require

START_SECONDS = 5.0
SAVE_SECONDS = 4.0
RETRY_SECONDS = 15.0
CONFIRM_SECONDS = 30.0
STARVED_SECONDS = 15.0  # the longest that an overloaded node sends no heartbeat


@dataclass
class Ranks:
    """A node's processes, which may outlive a generation."""

    seat: Seat
    generation: int
    step: int | None = None

    def wait(self, step):
        self.seat, self.step = replace(self.seat, waiting=True), step


class NodeRun:
    """One node's share of a generation."""

    def __init__(self, agent, assignment):
        self.agent, self.assignment = agent, assignment
        self.exit_info, self.lost = None, False
        self.silent_nodes, self.saves_alone = (), False
        self._final = None
        ranks = agent.ranks
        current = ranks and (ranks.seat.joiner or ranks.generation == assignment.generation - 1)
        if current and ranks.seat.waiting:
            ranks.seat, ranks.generation = replace(ranks.seat, waiting=False), assignment.generation
        else:
            agent.ranks = None
        world, key = agent.world, (assignment.trial, assignment.generation)
        if key not in world.groups:
            world.groups[key] = Group(world, assignment, agent.contents)
        self.group = world.groups[key]
        self.group.join(self)

    @property
    def active(self):
        return not (self.exit_info or self.lost)

    @property
    def working(self):
        return self.active and self.group.phase in ("training", "saving", "hanging")

    @property
    def can_survive(self):
        return self.active and self.assignment.recover and self.group.in_loop

    def report(self):
        return self._final or self.group.report(self)

    def apply(self, assignment):
        self.assignment, gone_at = assignment, self.agent.gone_at
        if not self.active:
            return
        if assignment.command == "kill":
            self.end(Outcome.STOPPED if self.group.stopping else Outcome.ABORTED)
            self.group.lose_node()
        elif assignment.lost and self.can_survive:
            self._begin_to_save_alone()
        elif assignment.command == "stop":
            self.group.stop()
        elif gone_at:
            margin = assignment.stop_margin or math.inf
            self.agent.world.clock.at(gone_at - margin, self._on_notice)

    def end(self, outcome, reason="", secondary=False):
        if self.active:
            if not self.wait_in_place() or outcome not in (Outcome.STOPPED, Outcome.ABORTED):
                self.agent.ranks = None
            self.exit_info = ExitInfo(
                outcome, self.agent.world.clock.now, reason, secondary=secondary
            )
            self._final = self.report()
            self.agent.changed()

    def wait_in_place(self):
        """Have the ranks wait at the end of a step, if they are wanted. Returns whether they do."""
        ranks, step = self.agent.ranks, self.group.step_reached
        if not (ranks and self.assignment.keep_ranks) or self.agent.gone_at:
            return False
        if step == self.agent.world.plan.steps:
            return False
        ranks.wait(ranks.step if step is None else step)
        return True

    def lose(self):
        if self.active:
            self._final, self.lost = self.report(), True
            self.group.lose_node()

    def miss_heartbeats(self, rank):
        if self.can_survive and not self.saves_alone:
            self.silent_nodes = (rank,)
            self._begin_to_save_alone()
            self.agent.changed()

    def _begin_to_save_alone(self):
        if not self.saves_alone:
            self.saves_alone = True
            self.group.lose_node()
            if self.wait_in_place():
                self.agent.changed()
            self.agent.world.clock.after(SAVE_SECONDS, self.group.save_alone, self)

    def _on_notice(self):
        if self.active:
            self.group.stop()


class Group:
    def __init__(self, world, assignment, contents):
        self._contents, self._bucket = contents, SimulatedBucket(contents, world.bucket_fails)
        self._world, self._clock, self._plan = world, world.clock, world.plan
        self._trial, self._number = assignment.trial, assignment.generation
        self._size, self._policy = assignment.nodes, assignment.saves
        self._log = ManifestLog(self._bucket, self._trial, self._number, assignment.saves)
        self._metrics = SegmentWriter(self._bucket, layout.metrics(self._trial, self._number))
        self._each = self._plan.step_seconds / assignment.nodes
        self.parts = {}
        self.phase, self.stopping = "gathering", False
        self._claimed = self._stop_delayed = False
        self._restored = self._committed = self._started_at = self._halted_at = None
        self._first = self._saves = 0
        self._took_over = False
        self._saving = None

    def join(self, part):
        rank = part.assignment.rank
        require(rank not in self.parts, f"rank {rank} of generation {self._number} ran twice")
        self.parts[rank] = part
        if self.phase == "ended":
            part.end(Outcome.STOPPED if self.stopping else Outcome.ABORTED)
        elif rank == 0:
            self._clock.after(0, self._claim)
        else:
            self._gather()

    def report(self, part):
        steps, leads = None, part.assignment.rank == 0
        if self._started_at and leads and self._plan.library:
            last, at = self._step(), self._started_at
            first_at, last_at = at + self._each, at + (last - self._first) * self._each
            times = (first_at, last_at) if last > self._first else ()
            steps = Steps(self._first, last, self._plan.steps, *times, in_place=self._took_over)
        phase = "training" if self._started_at else "restoring"
        if self._plan.in_place and (part.saves_alone or self.phase == "saving"):
            phase = "saving"
        return GenerationStatus(
            *(self._trial, self._number),
            phase="ended" if part.exit_info else phase,
            restored=self._restored,
            committed=self._committed if leads else None,
            started_at=self._started_at,
            steps=steps,
            save_seconds=SAVE_SECONDS if steps and self._committed else None,
            exit_info=part.exit_info,
            can_survive=part.can_survive,
            silent_nodes=part.silent_nodes,
        )

    @property
    def in_loop(self):
        stepped = self.phase in ("training", "hanging") and self._started_at is not None
        return self._plan.survives and stepped and (self._took_over or self._step() > self._first)

    @property
    def is_slow_to_stop(self):
        """Its script is slow to stop, or its last save is waiting for the bucket."""
        if self._stop_delayed or not self._world.is_on("flaky bucket"):
            return self._stop_delayed
        return any(p.active and (p.saves_alone or self.stopping) for p in self.parts.values())

    @property
    def step_reached(self):
        return self._step() if self._started_at else None

    @property
    def had_work(self):
        """A crash in the script's first minute is reported as a crash alone."""
        if not self.step_reached:
            return False
        exits = [part.exit_info for part in self.parts.values()]
        crashed = any(one and one.outcome == Outcome.CRASHED and not one.secondary for one in exits)
        return not (crashed and self._halted_at - self._started_at < 60)

    def save_alone(self, part):
        if not part.active:
            return
        bucket, step = self._bucket, self._step()
        key = f"{layout.save(self._trial, self._number, FINAL_SAVE)}/{part.assignment.rank}"
        files = [StoredFile(SAVED_ALONE, 1, "", 0, key)]
        try:
            bucket.put(key, b".")
            job = bucket, part.assignment, files, protocol.step_folder(step)
            survivor.commit(*job, Waiting(step), self._clock.now, self._took_over)
            self._world.seen["a survivor saved"] += 1
        except BucketError:
            self._clock.after(RETRY_SECONDS, self.save_alone, part)
            return
        except Superseded:
            self._world.seen["a stale generation was fenced off"] += 1
        part.end(Outcome.ABORTED)

    def _notice_silence(self):
        for rank in (rank for rank, part in self.parts.items() if part.lost):
            for part in self.parts.values():
                part.miss_heartbeats(rank)

    def _false_alarm(self):
        if self.phase == "training" and self.parts[0].can_survive:
            self._world.seen["a false alarm"] += 1
            self.parts[0].miss_heartbeats(1)

    def stop(self):
        if self.phase == "training" and self._world.during("slow stops"):
            if not self._stop_delayed:
                self._stop_delayed = True
                self._clock.at(self._world.end_of("slow stops"), self._stop_at_last)
        elif self.phase in ("gathering", "starting"):
            self.stopping = True
            self._end(Outcome.STOPPED)
        elif self.phase == "training":
            self.stopping = True
            self._save_and_end()
            for part in self.parts.values():
                if part.active and part.wait_in_place():
                    part.agent.changed()

    def _stop_at_last(self):
        self._stop_delayed = False
        self.stop()

    def lose_node(self):
        """A node has left. The others hang in a collective, or wait for its files."""
        if self.phase in ("training", "starting"):
            self.phase, self._halted_at = "hanging", self._clock.now
            self._clock.after(self._world.random.choice((1, 30, 600)), self._time_out)
            if self.in_loop and (timeout := self.parts[0].assignment.peer_timeout):
                self._clock.after(timeout, self._notice_silence)
        elif self.phase == "saving":
            self.phase = "waiting"
            for part in self.parts.values():
                part.agent.check_idle()

    def crash(self):
        if self.phase == "training":
            self._world.crashes[self._trial] += 1
            self._world.random.choice(list(self.parts.values())).end(Outcome.CRASHED, "A bug")
            self._end(Outcome.CRASHED, "A peer has gone", secondary=True)

    def check_gpus(self):
        broken = [part for part in self.parts.values() if part.agent.instance.gpu_broken]
        if broken and self.phase == "training":
            broken[0].end(Outcome.CRASHED, f"{protocol.GPU_FAULT}: it has fallen off the bus")
            self._end(Outcome.CRASHED, "A peer has gone", secondary=True)

    def _time_out(self):
        if not any(part.can_survive for part in self.parts.values()):
            self._end(Outcome.CRASHED, "A peer has gone", secondary=True)
            return
        self._clock.after(CONFIRM_SECONDS, self._give_up_waiting)

    def _give_up_waiting(self):
        for part in self.parts.values():
            if not part.saves_alone:
                part.end(Outcome.CRASHED, "A peer has gone", secondary=True)

    def _end(self, outcome, reason="", secondary=False):
        self.phase, self._halted_at = "ended", self._halted_at or self._clock.now
        for part in self.parts.values():
            part.end(outcome, reason, secondary)

    def _step(self):
        seconds = (self._halted_at or self._clock.now) - self._started_at
        return min(self._plan.steps, self._first + int(seconds / self._each + 1e-4))

    def _claim(self):
        if not self.parts[0].active:
            return
        asked = self.parts[0].assignment
        try:
            self._log.claim(self._clock.now, asked.damaged, asked.suspect, asked.restore)
        except BucketError:
            self._clock.after(RETRY_SECONDS, self._claim)
        except Superseded:
            self._end(Outcome.ABORTED)
        else:
            if self._contents is self._world.contents:
                self._world.promises.restoring(asked, self._log.base)
            if self._log.all_damaged:
                self.parts[0].end(Outcome.DAMAGED, "every checkpoint that is kept is damaged")
                self._end(Outcome.ABORTED)
                return
            self._claimed = True
            self._gather()

    def _gather(self):
        present = sum(part.active for part in self.parts.values())
        if self.phase == "gathering" and self._claimed and present == self._size:
            self.phase = "starting"
            seats = [self.parts[rank].agent.ranks for rank in range(self._size)]
            self._took_over = bool(
                group_of(self.parts[0].assignment, [r and r.seat for r in seats])
            )
            self._clock.after(0.5 if self._took_over else START_SECONDS, self._start)

    def _start(self):
        if self.phase != "starting":
            return
        base, corrupted = self._log.base, self._world.corrupted
        if self._took_over:
            self._first = self.parts[0].agent.ranks.step
            require(not base or self._first >= base.commit.step, "stale ranks were taken over")
            steps = {
                p.agent.ranks.step for p in self.parts.values() if not p.agent.ranks.seat.joiner
            }
            require(len(steps) == 1, f"ranks at the steps {steps} were taken over together")
            self._world.seen["ranks were taken over"] += 1
            for ranks in (part.agent.ranks for part in self.parts.values()):
                if ranks.seat.joiner:
                    self._world.seen["a node joined in place"] += 1
                ranks.seat = replace(ranks.seat, joiner=False)
        else:
            for rank, part in self.parts.items():
                able = self._plan.in_place and part.assignment.in_place and part.assignment.recover
                part.agent.ranks = Ranks(Seat(rank, self._size), self._number) if able else None
        if base and not self._took_over:
            self._restored, self._first = base.number, base.commit.step
            if corrupted.get((self._trial, base.number)) == "damaged":
                self._world.crashes[self._trial] += 1
                self.parts[0].end(Outcome.DAMAGED, "A file does not match its checksum")
                self._end(Outcome.ABORTED)
                return
        self.phase, self._started_at = "training", self._clock.now
        self._clock.log("nodes", f"generation {self._number} trains from step {self._first}")
        self._world.promises.training(self.parts[0], self._first)
        if (self._trial, self._restored) in corrupted:
            self.crash()
            return
        self._clock.after((self._plan.steps - self._first) * self._each, self._save_and_end)
        first_save = self._each if self._took_over else self._plan.save_seconds
        self._clock.after(first_save, self._save_periodically)
        timeout = self.parts[0].assignment.peer_timeout or math.inf
        overloaded = self._plan.boot_seconds % 1 < 0.2 and not self._plan.promised
        if self._plan.survives and overloaded and timeout < STARVED_SECONDS:
            self._clock.after(3 * self._each, self._false_alarm)
        self.parts[0].agent.changed()
        self.check_gpus()

    def _save_periodically(self):
        if self.phase == "training":
            self._save()
            self._clock.after(self._plan.save_seconds, self._save_periodically)

    def _save_and_end(self):
        if self.phase == "training":
            self.phase, self._halted_at = "saving", self._clock.now
            self._save()

    def _save(self):
        if self._saving is None:
            self._saves, self._saving = self._saves + 1, self._step()
            self._clock.after(SAVE_SECONDS / 2, self._upload, self._saving)

    def _upload(self, step):
        """A shard from each node, and a file that never changes and so is sent only once."""
        base, folder = self._log.base, layout.save(self._trial, self._number, self._saves)
        files = [StoredFile(f"shard-{n}", 1, "", 0, f"{folder}/{n}") for n in range(self._size)]
        same = base.files[-1] if base else StoredFile("same", 1, "", 0, f"{folder}/same")
        try:
            for rank, file in enumerate(files if base else [*files, same]):
                if not self.parts[rank % self._size].active:
                    return
                self._bucket.put(file.key, b".")
        except BucketError:
            self._clock.after(RETRY_SECONDS, self._upload, step)
        else:
            self._clock.after(SAVE_SECONDS / 2, self._commit, [*files, same], step)

    def _commit(self, files, step):
        if not self.parts[0].active or self.parts[0].saves_alone:
            return
        score = (self._trial * 0.37 + step * 0.013) % 1 if self._policy.metric else None
        try:
            if self._log.still_stored(files):
                self._committed = self._log.commit(files, self._clock.now, step, score).number
                self._clock.log("nodes", f"commit {self._committed} holds step {step}")
                self._log.prune(self._saves)
        except BucketError:
            self._saving = None
            self._clock.after(RETRY_SECONDS, self._save)
            return
        except Superseded:
            self._world.seen["a stale generation was fenced off"] += 1
            self._end(Outcome.ABORTED)
            return
        self._saving = None
        if score is not None:
            self._metrics.append(protocol.encode(Progress(step, self._clock.now, {"loss": score})))
            with suppress(BucketError):
                self._metrics.flush()
        if self.phase == "saving" and step < self._step():
            self._save()
        elif self.phase == "saving":
            self._end(Outcome.STOPPED if self.stopping else Outcome.SUCCEEDED)
