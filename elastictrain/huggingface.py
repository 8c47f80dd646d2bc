"""Save on a preemption notice, and report metrics, from the Hugging Face Trainer."""

import atexit
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from elastictrain.train.agent_client import has_agent
from elastictrain.train.callbacks import TrainerSync
from elastictrain.train.distributed.group import RankGroup

__all__ = ["ElasticCallback"]


class ElasticCallback(TrainerCallback):
    """Add it to the Trainer's `callbacks`. It takes no arguments, and does nothing outside etrain.

    On a notice or a pause, the Trainer saves at the end of the step and the script exits with
    status 0. `train()` raises ValueError if `output_dir` is not in `checkpoint.dir`, or if
    `save_only_model` is set.
    """

    def __init__(self) -> None:
        self._sync: TrainerSync | None = None
        self._last_hook_at = 0.0  # the Trainer has no hook for the start of a save

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if not has_agent():
            return
        self._sync = TrainerSync(RankGroup(), state.global_step, state.max_steps)
        _keep_default_group()
        if not Path(args.output_dir or "").resolve().is_relative_to(self._sync.checkpoint_dir):
            raise ValueError(
                f"The Trainer saves in {args.output_dir}, which etrain does not keep, so a "
                "preemption would lose everything. Set it as checkpoint.dir in exp.yaml."
            )
        if args.save_only_model:
            raise ValueError("With save_only_model the Trainer cannot resume. Turn it off.")

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._sync:
            self._sync.step_done(state.global_step, last=control.should_training_stop)
            self._last_hook_at = time.monotonic()
            if self._sync.save_pending:
                control.should_save = True
                if args.save_strategy == "best" and not control.should_training_stop:
                    control.should_evaluate = False  # a worse score would cancel the save

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **hook: Any
    ) -> None:
        if self._sync:
            self._sync.log(state.global_step, hook.get("logs") or {})
            self._sync.reporter.flush()
            self._last_hook_at = time.monotonic()

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._sync:
            folder = Path(args.output_dir or "", f"checkpoint-{state.global_step}")
            self._sync.saved(state.global_step, folder, time.monotonic() - self._last_hook_at)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._sync:
            self._sync.reporter.flush()


def _keep_default_group() -> None:
    """Keep the default process group until exit, so that the Trainer's DDP does not free it.

    DDP would wait for gloo's threads while it holds the GIL, which they may need: a deadlock.
    """
    groups = [dist.group.WORLD]
    atexit.register(groups.clear)
