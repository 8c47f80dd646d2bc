"""The callbacks, in the real trainers."""

import gc
import os
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

from elastictrain.common.protocol import Hello, Progress, Saved, Started, Stopping
from tests.train.fake_agents import note
from tests.train.scripts import policy, trigger

STOP = {"stop": True}
POINTS = torch.linspace(0, 1, 32).view(-1, 1)


def batch_size():
    """With two accumulations, an epoch has four steps at any size."""
    return 4 // int(os.environ.get("WORLD_SIZE", "1"))


def newest(pattern):
    return max(map(str, Path("checkpoints").glob(pattern)), default=None)


class Regression(nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def hugging_face(events=None, **options):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from elastictrain.huggingface import ElasticCallback

    class Events(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            note(step=state.global_step + 1)
            trigger(events, state.global_step + 1, args.process_index)

    samples = [{"x": point, "labels": point} for point in POINTS]
    defaults = {"output_dir": "checkpoints", "save_steps": 6, "eval_steps": 6}
    arguments = TrainingArguments(
        **defaults | options,
        max_steps=9,
        per_device_train_batch_size=batch_size(),
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        logging_steps=2,
        use_cpu=True,
        report_to="none",
    )
    trainer = Trainer(
        Regression(1, 1),
        arguments,
        train_dataset=samples,
        eval_dataset=samples,
        callbacks=[Events(), ElasticCallback()],
    )
    trainer.train(resume_from_checkpoint=newest("checkpoint-*"))
    note(finished=True)


def lightning(events=None, package="lightning.pytorch"):
    from elastictrain.lightning import ElasticCallback

    pl = import_module(package)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Regression(1, 1)

        def training_step(self, batch, index):
            if index % 2 == 0:  # in the middle of an accumulation
                note(step=self.global_step + 1)
                trigger(events, self.global_step + 1, self.global_rank)
            loss = self.net(batch, batch)["loss"]
            self.log("loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("eval_loss", self.net(batch, batch)["loss"], sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    size = int(os.environ.get("WORLD_SIZE", "1"))
    saves = pl.callbacks.ModelCheckpoint("checkpoints", "last", enable_version_counter=False)
    trainer = pl.Trainer(
        accelerator="cpu",
        num_nodes=size,
        devices=1,
        strategy="ddp" if size > 1 else "auto",
        max_steps=9,
        accumulate_grad_batches=2,
        val_check_interval=12,
        check_val_every_n_epoch=None,
        log_every_n_steps=2,
        logger=False,
        enable_progress_bar=False,
        callbacks=[saves, ElasticCallback()],
    )
    loaders = [torch.utils.data.DataLoader(POINTS, batch_size()) for _ in range(2)]
    trainer.fit(Module(), *loaders, ckpt_path=newest("last.ckpt"))
    note(finished=True)


def pytorch_lightning(events, alone):
    if alone:
        del sys.modules["elastictrain.lightning"]  # which the fork server has imported
        sys.modules |= dict.fromkeys(n for n in sys.modules if n.split(".")[0] == "lightning")
    lightning(events, "pytorch_lightning")


both = pytest.mark.parametrize("script", [hugging_face, lightning])


@both
def test_notices_in_and_between_epochs_redo_no_step(agents, script):
    first = agents.run(script, 2, events={(3, 1): STOP})
    for node in first:
        hello, saved, stopping = node.events(Hello, Saved, Stopping)
        assert (hello, saved.step, stopping) == (Hello(announces_saves=False), 3, Stopping())
        assert not node.notes("finished")
    assert first[0].events(Progress)[-1].step == 3

    (second,) = agents.run(script, events={(4, 0): STOP})
    third, _ = agents.run(script, 2, events={(9, 0): STOP})
    generations = first[0], second, third
    assert [node.events(Started) for node in generations] == [[Started(n, 9)] for n in (0, 3, 4)]
    assert [step for node in generations for step in node.notes("step")] == list(range(1, 10))
    assert third.notes("finished") and not third.events(Stopping)


@both
def test_requested_and_periodic_saves_are_labelled_with_their_own_steps_metric(agents, script):
    events = {(1, 0): {"save_requests": 1}, (8, 0): {"save_requests": 2}}
    (node,) = agents.run(script, events=events, control=policy(metric="eval_loss"))
    logged = {
        name: {e.step: e.metrics[name] for e in node.events(Progress) if name in e.metrics}
        for name in ("loss", "eval_loss")
    }
    assert {2, 4, 6, 8} <= logged["loss"].keys()
    labels = [(saved.step, saved.metric) for saved in node.events(Saved)]
    assert labels[:3] == [(1, None), (6, logged["eval_loss"][6]), (8, None)]
    assert all((node.folder / "checkpoints" / saved.path).exists() for saved in node.events(Saved))


@both
def test_outside_etrain_a_callback_does_nothing(agents, script):
    (node,) = agents.run(script, agent=False, torchrun=False)
    assert node.notes("finished") and not node.events()


@pytest.mark.parametrize("alone", [False, True])
def test_pytorch_lightning_saves_on_a_notice_with_or_without_the_other_package(agents, alone):
    (first,) = agents.run(pytorch_lightning, events={(3, 0): STOP}, alone=alone)
    (second,) = agents.run(pytorch_lightning, events=None, alone=alone)
    assert first.events(Stopping) and second.events(Started) == [Started(3, 9)]
    assert first.notes("step") + second.notes("step") == list(range(1, 10))


def gloo_threads():
    names = [task.read_text() for task in Path("/proc/self/task").glob("*/comm")]
    return sum("gloo_runloop" in name for name in names)


def frees_its_trainer():
    hugging_face()
    torch.distributed.destroy_process_group()
    gc.collect()
    note(threads=gloo_threads())


def test_the_trainers_ddp_never_ends_gloos_threads_which_could_deadlock(agents):
    for node in agents.run(frees_its_trainer, 2):
        assert node.notes("threads") == [2]  # the default group's


def test_a_trainer_that_saves_only_its_best_still_saves_on_notice(agents):
    options = {"save_strategy": "best", "metric_for_best_model": "loss", "greater_is_better": True}
    (node,) = agents.run(hugging_face, events={(4, 0): STOP}, eval_steps=1, **options)
    assert [saved.step for saved in node.events(Saved)] == [1, 4]


def test_a_trainer_that_saves_outside_the_kept_folder_is_refused(agents):
    (node,) = agents.run(hugging_face, output_dir="elsewhere", fails=True)
    assert "Set it as checkpoint.dir in exp.yaml" in node.output
