"""After another node is lost, have this node's ranks save, and commit what they write."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from elastictrain.agent.checkpoint import survivor
from elastictrain.agent.checkpoint.uploader import TICK_SECONDS, Cancelled, Uploader
from elastictrain.agent.checkpoint.watcher import CheckpointFolder
from elastictrain.agent.context import GenerationContext
from elastictrain.agent.generation.peers import PeerWatch
from elastictrain.common import protocol
from elastictrain.common.protocol import Assignment, Waiting
from elastictrain.storage import digests
from elastictrain.storage.checkpoints import StoredFile
from elastictrain.storage.coordination import FINAL_SAVE

# The time that ranks have to finish their step, which each computes for all ranks, and to write.
MIN_STEP_SECONDS = 120.0
MAX_STEP_SECONDS = 600.0
WRITE_SECONDS = 600.0
# With no loss reported: how long ranks may wait after their group has broken (they give up after
# 30 s), and how long a regroup may take.
BROKEN_SECONDS = 20.0
REGROUP_SECONDS = 600.0
FALLBACK = "The run goes on from the last checkpoint"


class Rescue:
    """One generation's response to a lost node. `retry` repeats a call after a bucket error."""

    def __init__(
        self,
        context: GenerationContext,
        assignment: Callable[[], Assignment],
        retry: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._context, self._script = context, context.script
        self._assignment, self._retry = assignment, retry
        self._peers: PeerWatch | None = None
        self._uploader = Uploader(context, "survivor-staging")
        self.begun = self._ended = self._ranks_wait = False
        self._saved = self._failed = self._knows_of_loss = False
        self._began_at = self._working_at = time.monotonic()
        self.fault = ""  # why the ranks save although no node is lost

    @property
    def silent_nodes(self) -> tuple[int, ...]:
        return tuple(sorted(self._peers.lost)) if self._peers else ()

    @property
    def is_possible(self) -> bool:
        """Whether this node may save, or is saving, so that it must not be killed for a loss."""
        return not self._ended and (self.begun or self._script.can_survive or self._is_undecided)

    @property
    def _is_undecided(self) -> bool:
        """In the first step, which may have ended by the time the supervisor acts on the status."""
        script = self._script
        in_first_step = script.announces_saves and script.recovery is None
        return in_first_step and self._assignment().recover and not self._knows_of_loss

    @property
    def allows_takeover(self) -> bool:
        """Whether going on from the ranks' state, with no further commit, would lose nothing."""
        state, log = self._script.waiting, self._context.manifest_log
        if not (state and self._ranks_wait) or self._failed or self.fault:
            return False
        if self._context.assignment.rank or self._saved:
            return True
        # Only `_save` warns of a partial mean.
        return not state.partial_mean and state.best_step in (None, *(c.step for c in log.kept))

    def is_needed(self) -> bool:
        """Call this often while the ranks run. It starts the heartbeats after their first step."""
        assignment = self._assignment()
        if self._script.control.lost and not self.begun:  # they were taken over only to save
            self.begun = True
            return True
        if assignment.lost and not self._knows_of_loss:
            self._script.read_events()
            self._knows_of_loss = True
        is_over = self._ended or assignment.command == "kill"
        if self.begun or is_over or not self._script.can_survive:
            return False
        if assignment.peer_timeout and not self._peers:
            self._peers = PeerWatch(assignment, self._context.coordination)
        is_lost = bool(assignment.lost or self.silent_nodes)
        self.fault = "" if is_lost else self._group_fault()
        self.begun = is_lost or bool(self.fault)
        return self.begun

    def _group_fault(self) -> str:
        script, now = self._script, time.monotonic()
        if script.stopping or not script.ranks_waiting:
            self._working_at = now
        if now - self._working_at > BROKEN_SECONDS:
            return "The ranks' process group failed, although no node was lost"
        regrouping = script.control.group and not (script.started or self._context.assignment.rank)
        if regrouping and now - self._began_at > REGROUP_SECONDS:
            return f"The ranks did not form a new process group in {REGROUP_SECONDS:.0f} s"
        return ""

    def on_exit(self, ranks_wait: bool) -> None:
        """Training is over. Ranks that wait can still save, and be taken over."""
        self._ranks_wait, self._ended = ranks_wait, not ranks_wait

    def run(self) -> None:
        """Returns once the ranks' state is committed, or cannot be. Raises `Superseded`."""
        self._script.update_control(lost=True)
        with suppress(Cancelled):
            state = self._wait_for_step()
            if state and state.step is not None:  # a joiner may have no state yet
                self._save(state, protocol.step_folder(state.step))
                self._failed = not self._saved
            else:
                self._failed = state is None

    def end(self) -> None:
        self._ended = True

    def close(self) -> None:
        self.end()
        if self._peers:
            self._peers.close()

    def _wait_for_step(self) -> Waiting | None:
        script, assignment = self._script, self._context.assignment
        alone = 2 * assignment.nodes * assignment.procs * script.step_seconds
        seconds = min(MIN_STEP_SECONDS + alone, MAX_STEP_SECONDS)

        def waits() -> bool:
            # A shell job's ranks are its own affair, and are never taken over.
            count = assignment.procs if assignment.in_place else 1
            return script.waiting is not None and script.ranks_waiting >= count

        if not self._wait(waits, seconds, "finish its step"):
            return None
        state = script.waiting
        assert state
        best, bucket = state.best_step, self._context.bucket
        # Only redoing its steps can bring back a best checkpoint that was not uploaded.
        saved_now = best == state.step and state.metric is not None
        if best is None or saved_now:
            return state
        if self._retry(partial(survivor.is_committed, bucket, assignment, best)):
            return state
        self._context.warn(f"A node was lost before the best checkpoint was stored. {FALLBACK}.")
        return None

    def _save(self, state: Waiting, path: str) -> None:
        context = self._context
        root = self._script.folder / protocol.SURVIVOR_FOLDER
        if not self._wait((root / path).exists, WRITE_SECONDS, "save"):
            return
        # In a thread, so that a generation that takes the ranks over need not wait for it.
        upload = (pool := ThreadPoolExecutor(1)).submit(self._upload, root, path)
        pool.shutdown(wait=False)
        while not wait([upload], TICK_SECONDS / 4).done:
            if self._assignment().command == "kill":
                self._uploader.cancel()
                raise Cancelled
        if not (files := upload.result()):
            return
        job = context.bucket, context.assignment, files, path, state
        self._retry(lambda: survivor.commit(*job, time.time(), self._script.took_over))
        self._saved = True
        self._warn_of_gaps(state)
        with suppress(OSError):  # so that the next generation need not download it
            shutil.rmtree(context.folder.path / path, ignore_errors=True)
            shutil.copytree(root / path, context.folder.path / path, copy_function=digests.link)

    def _upload(self, root: Path, path: str) -> tuple[StoredFile, ...]:
        with self._uploader.staging() as staging:
            copies = CheckpointFolder(root, None, False).hard_link(path, staging)
            files = self._uploader.describe(copies, FINAL_SAVE, {})
            self._retry(lambda: self._uploader.upload(copies, files, ()))
        return files

    def _warn_of_gaps(self, state: Waiting) -> None:
        if state.partial_mean:
            self._context.warn(
                f"A node was lost in step {state.step}, so run.mean returned one rank's value "
                "there. The step does not count for the best checkpoint."
            )
        if 0 in (*self.silent_nodes, *self._assignment().lost):
            self._context.warn(
                f"Node 0 was lost by step {state.step}. No step is redone, so the metrics and "
                "files that it had not uploaded yet are missing."
            )

    def _wait(self, condition: Callable[[], bool], seconds: float, what: str) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            died = self._context.workers_interrupted()
            self._script.read_events()
            if self._assignment().command == "kill":
                raise Cancelled
            if condition():
                return True
            if died or not self._script.can_survive:
                return False
            if time.monotonic() > deadline:
                self._context.warn(f"The script did not {what} in {seconds:.0f} s. {FALLBACK}.")
                return False
            time.sleep(TICK_SECONDS / 4)
