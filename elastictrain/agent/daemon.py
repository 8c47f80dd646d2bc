"""The agent's main loop: apply the desired state, send status, and terminate an idle node."""

import shutil
import subprocess
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Event, Thread

from elastictrain.agent import preemption, processes
from elastictrain.agent.batch import BatchJob
from elastictrain.agent.generation import fixed_paths
from elastictrain.agent.generation.fork_server import StandbyTorchrun
from elastictrain.agent.generation.joiner import IdleRanks
from elastictrain.agent.generation.kept_ranks import KeptRanks
from elastictrain.agent.generation.runner import STATUS_FILE, Generation, control_dir_of
from elastictrain.agent.gpus import GpuMonitor
from elastictrain.agent.heartbeat import Heartbeat
from elastictrain.agent.ports import ReservedPorts
from elastictrain.agent.setup.environment import Environment
from elastictrain.common import protocol
from elastictrain.common.protocol import (
    AgentStatus,
    Assignment,
    DesiredState,
    ExitInfo,
    GenerationStatus,
    Outcome,
)
from elastictrain.common.serialization import FormatError
from elastictrain.common.socket_channel import Listener
from elastictrain.storage.bucket import Bucket, BucketError, open_bucket
from elastictrain.storage.coordination import Coordination, NodeAbsent, StopFlag

TICK_SECONDS = 0.1
FAST_TICK_SECONDS = 0.01  # for FAST_SECONDS after a new command, since a regroup waits for replies
FAST_SECONDS = 1.0
STATUS_SECONDS = 2.0
NOTICE_SECONDS = 1.0
ANNOUNCE_RETRY_SECONDS = 2.0
FREE_PORTS = 16  # so many trials can start on this node at a time

# How long a node with nothing to do waits for a message from a supervisor, by how its work ended.
IDLE_SECONDS = 600.0
LINGER_SECONDS = {Outcome.SUCCEEDED: 10.0, Outcome.STOPPED: IDLE_SECONDS}
FAILED_SECONDS = 30.0
NOTICED_JOB_SECONDS = 5.0  # a batch job that has stopped for a notice makes way for its successor


def serve(root: Path) -> None:
    # Kill a previous agent's ranks, since nothing would upload their checkpoints.
    processes.kill_marked(str(root / "generations"))
    fixed_paths.release_all(root)
    Agent(root).run()


def idle_timeout(exits: list[ExitInfo], hold: float) -> float:
    waits = [LINGER_SECONDS.get(one.outcome, max(FAILED_SECONDS, hold)) for one in exits]
    return max(waits, default=max(IDLE_SECONDS, hold))


class Agent:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._batch = BatchJob.find()
        self._desired = self._batch.first_desired if self._batch else None
        self._secrets = (self._desired and self._desired.secrets) or {}
        self._environment: Environment | None = None
        self._generations: dict[tuple[int, int], Generation | AbandonedGeneration] = {}
        self._ports = ReservedPorts(FREE_PORTS)
        self._status = AgentStatus(0.0, free_ports=self._ports.numbers)
        self._failure: ExitInfo | None = None
        self._prepared = False
        self._version = 0
        self._standby: StandbyTorchrun | None = None
        self._idle_ranks = IdleRanks()
        self._gpus = GpuMonitor()
        self._notice_gone_at: float | None = None
        self._rebalance_recommended = False
        self._active_at = self._commanded_at = time.monotonic()
        self._wake = Event()
        self._listener = Listener(self._receive)

    def run(self) -> None:
        while not (first := self._desired):
            self._wake.wait(TICK_SECONDS)
        desired, job = first, first.job
        bucket = open_bucket(job.bucket, lambda: (self._desired or first).job.bucket)
        heartbeat = Heartbeat(bucket, job.node, self._root, self._get_status)
        if poller := preemption.POLLERS.get(job.notices):
            Thread(target=self._poll_notices, args=[poller()], daemon=True).start()
        Thread(target=self._gpus.run, args=[self._is_training], daemon=True).start()
        if batch := self._batch:
            Thread(
                target=batch.agree_on_start, args=[bucket, self._get_status], daemon=True
            ).start()
        sent_at = 0.0
        while not self._is_done(self._desired or desired):
            self._wake.clear()
            earlier = self._status
            desired = self._desired or desired
            if batch:
                desired = batch.with_own_generation(desired)
                batch.store(desired, self._status, self._secrets)
            self._apply(desired, bucket)
            self._status = self._observe(desired)
            if self._status != earlier or time.monotonic() - sent_at >= STATUS_SECONDS:
                sent_at = time.monotonic()
                self._listener.send(protocol.encode(replace(self._status, time=time.time())))
            if _milestones(self._status) != _milestones(earlier):
                heartbeat.send_now()
            is_fast = time.monotonic() - self._commanded_at < FAST_SECONDS
            self._wake.wait(FAST_TICK_SECONDS if is_fast else TICK_SECONDS)
        self._status = replace(self._status, ending_itself=True)
        if batch:
            batch.store(desired, self._status, self._secrets)
        heartbeat.send_last()
        if batch:  # Slurm may lose track of a process whose parent has exited
            processes.kill_marked(str(self._root))
        subprocess.run(job.end_command, cwd=self._root.parent, check=False)

    def _get_status(self) -> AgentStatus:
        return self._status

    def _receive(self, line: bytes) -> None:
        desired = protocol.decode(line, DesiredState)
        self._secrets = desired.secrets or self._secrets
        if self._desired and _commands(desired) != _commands(self._desired):
            self._commanded_at = time.monotonic()
        self._desired, self._active_at = desired, time.monotonic()
        self._wake.set()

    def _apply(self, desired: DesiredState, bucket: Bucket) -> None:
        job = desired.job
        working = any(not one.status().exit_info for one in self._generations.values())
        free = not working and self._status.phase != "preparing"
        changed = job.version != self._version and self._secrets.keys() >= set(job.secret_names)
        if changed and free and self._end_idle_ranks():
            if self._standby:
                self._standby.discard()
            environment = self._environment = Environment(self._root, job, self._secrets)
            standby = self._standby = StandbyTorchrun(environment)
            self._version, self._prepared, self._failure = job.version, False, None
            arguments = environment, standby if job.torchrun else None, bucket
            Thread(target=self._prepare, args=arguments, daemon=True).start()
        wanted = {(a.trial, a.generation): a for a in desired.assignments}
        for key, generation in list(self._generations.items()):
            generation.assignment = wanted.get(key, replace(generation.assignment, command="kill"))
            if key not in wanted and generation.status().exit_info:
                self._generations.pop(key).remove()
                self._idle_ranks.kept = generation.kept or self._idle_ranks.kept
        for key, assignment in wanted.items():
            trial_is_free = all(trial != assignment.trial for trial, _ in self._generations)
            current = self._prepared and self._version == job.version
            control_dir = control_dir_of(self._root, assignment)
            # Ranks that wait may have steps to save, even if the generation is stopped already.
            stopped = assignment.command != "run" and not (current and self._idle_ranks.kept)
            if trial_is_free and (control_dir.exists() or stopped):
                self._generations[key] = AbandonedGeneration(assignment, control_dir, bucket)
            elif self._environment and self._standby and current and trial_is_free:
                if not self._idle_ranks.stop_joining():
                    continue
                kept = self._idle_ranks.take()
                self._ports.release(assignment.master_port)
                self._status = replace(self._status, free_ports=self._ports.numbers)
                generation = Generation(assignment, self._environment, bucket, self._standby, kept)
                self._generations[key] = generation
        is_idle = self._prepared and self._version == job.version and not self._generations
        if is_idle and self._environment and self._standby:
            self._idle_ranks.update(desired.join, self._environment, bucket, self._standby)

    def _end_idle_ranks(self) -> bool:
        """End the ranks that run an earlier version. False if that must be tried again."""
        if not self._idle_ranks.stop_joining():
            return False
        owners: list[Generation | AbandonedGeneration | IdleRanks] = [*self._generations.values()]
        for owner in [*owners, self._idle_ranks]:
            if kept := owner.kept:
                owner.kept = None
                kept.end()
        return True

    def _prepare(
        self, environment: Environment, standby: StandbyTorchrun | None, bucket: Bucket
    ) -> None:
        try:
            self._failure = environment.prepare(bucket, standby.start if standby else lambda: None)
            if standby and not self._failure:
                standby.start_and_wait()
        except Exception:
            lines = tuple(traceback.format_exc().splitlines())
            self._failure = ExitInfo(Outcome.FAILED, time.time(), "The node's agent failed", lines)
        self._prepared = not self._failure
        self._wake.set()

    def _observe(self, desired: DesiredState) -> AgentStatus:
        expiry = desired.job.expires_at if time.time() >= desired.job.warn_at else None
        deadlines = (self._notice_gone_at, desired.gone_at, expiry, self._status.gone_at)
        gone_at = min((at for at in deadlines if at), default=None)
        for generation in self._generations.values():
            generation.notify(gone_at, self._rebalance_recommended + bool(gone_at))
        interrupted = preemption.SlurmNotices.signalled_at and not self._status.failure
        seats = [self._idle_ranks.seat, *(one.seat for one in self._generations.values())]
        status = replace(
            self._status,
            seat=next(filter(None, seats), None),
            join_failed=self._idle_ranks.join_failed,
            failure=None if interrupted else self._failure,
            own_start=self._batch.proposal if self._batch else None,
            version=self._version,
            gpus=self._gpus.reading,
            gone_at=gone_at,
            generations=tuple(generation.status() for generation in self._generations.values()),
        )
        if status.failure:
            return replace(status, phase="failed")
        if self._environment:
            return replace(status, phase="ready" if self._prepared else "preparing")
        return status

    def _is_training(self) -> bool:
        return any(generation.phase == "training" for generation in self._status.generations)

    def _is_done(self, desired: DesiredState) -> bool:
        status, is_ec2 = self._status, desired.job.notices == protocol.NoticeSource.EC2
        if self._batch and self._notice_gone_at and status.gone_at:
            return self._may_leave_job(desired)
        # A spot instance's first hour is free only if EC2 itself terminates it.
        left_to_ec2 = is_ec2 and status.gone_at == self._notice_gone_at
        grace = protocol.INTERRUPTION_GRACE if left_to_ec2 else 0.0
        if status.gone_at and time.time() >= min(status.gone_at + grace, desired.job.expires_at):
            return True
        preparing = status.phase == "preparing" or (self._batch and self._batch.waiting)
        if preparing or any(g.working for g in self._generations.values()):
            self._active_at = time.monotonic()
        exits = [status.failure, *(generation.exit_info for generation in status.generations)]
        exits += [self._batch.peer_failure] if self._batch and not status.generations else []
        idle = time.monotonic() - self._active_at
        return idle > idle_timeout([one for one in exits if one], desired.hold_seconds)

    def _may_leave_job(self, desired: DesiredState) -> bool:
        """After a notice. Slurm itself ends a save that takes too long."""
        if not all(generation.exit_info for generation in self._status.generations):
            self._active_at = time.monotonic()
            return time.time() >= desired.job.expires_at
        idle = time.monotonic() - self._active_at
        return bool(preemption.SlurmNotices.signalled_at) or idle > NOTICED_JOB_SECONDS

    def _poll_notices(self, poller: preemption.Poller) -> None:
        """Record the earliest termination time: a preemption can follow a maintenance notice."""
        while not self._status.ending_itself:
            with suppress(Exception):  # whatever went wrong, the next poll may work
                if notice := poller.poll(time.time()):
                    ends = filter(None, (self._notice_gone_at, notice.gone_at))
                    self._notice_gone_at = min(ends, default=None)
                    self._rebalance_recommended |= notice.gone_at is None
                    self._wake.set()
            time.sleep(NOTICE_SECONDS)


class AbandonedGeneration:
    """A generation that this agent will not run: an earlier agent started it, or it was stopped.

    Has the interface of `Generation`. It only tells the other nodes not to wait for this one.
    """

    working = False
    seat = None
    kept: KeptRanks | None = None

    def __init__(self, assignment: Assignment, control_dir: Path, bucket: Bucket) -> None:
        self.assignment, self._control_dir = assignment, control_dir
        trial, number = assignment.trial, assignment.generation
        self._coordination = Coordination(bucket, trial, number)
        self._removed = Event()
        with suppress(OSError, FormatError):
            final = (control_dir / STATUS_FILE).read_bytes()
            self._status = protocol.decode(final, GenerationStatus)
            return
        if control_dir.exists():
            exit_info = ExitInfo(Outcome.CRASHED, time.time(), protocol.AGENT_RESTARTED)
        else:
            stopped = assignment.command == "stop"
            exit_info = ExitInfo(Outcome.STOPPED if stopped else Outcome.ABORTED, time.time())
        self._status = GenerationStatus(trial, number, "ended", exit_info=exit_info)
        if assignment.nodes > 1:
            Thread(target=self._announce_exit, daemon=True).start()

    def status(self) -> GenerationStatus:
        return self._status

    def notify(self, gone_at: float | None, notices: int) -> None:
        pass

    def remove(self) -> None:
        self._removed.set()
        shutil.rmtree(self._control_dir, ignore_errors=True)

    def _announce_exit(self) -> None:
        while not self._removed.is_set():
            with suppress(BucketError, FormatError):
                self._coordination.post_if_absent(StopFlag("abort"))
                self._coordination.post_if_absent(NodeAbsent())  # for nodes that are stopping
                self._coordination.abandon(self.assignment.rank)
                return
            self._removed.wait(ANNOUNCE_RETRY_SECONDS)


def _commands(desired: DesiredState) -> list[object]:
    return [(one.command, one.lost) for one in desired.assignments if one.command != "run"]


def _milestones(status: AgentStatus) -> object:
    """The fields whose change is written to the heartbeat at once."""
    exits = [generation.exit_info for generation in status.generations]
    return status.phase, status.gone_at, status.own_start, exits
