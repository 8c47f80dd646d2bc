"""The library under etrain: whatever happens to the nodes, training is the same."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).with_name("library_script.py")


class Record:
    """What library_script.py has written down."""

    def __init__(self, file):
        self.file = file

    def _shares(self):
        shares = defaultdict(lambda: defaultdict(dict))
        text = self.file.read_text() if self.file.exists() else ""
        for line in text.split("\n")[:-1]:
            start, size, step, rank, seen = json.loads(line)
            shares[start, size][step][rank] = seen
        return shares

    def generations(self):
        """For each: its size, and the samples of every step that all its ranks finished."""
        return [
            (size, {n: joined(ranks) for n, ranks in steps.items() if len(ranks) == size})
            for (_, size), steps in self._shares().items()
        ]

    def interrupted(self):
        """By generation and step, the samples of the steps that only some ranks finished."""
        return {
            (number, step): joined(ranks)
            for number, ((_, size), steps) in enumerate(self._shares().items())
            for step, ranks in steps.items()
            if len(ranks) < size
        }

    def trains_on(self, size, steps=6):
        generations = self.generations()
        return generations and generations[-1][0] == size and len(generations[-1][1]) >= steps


def joined(shares):
    return [sample for rank in sorted(shares) for sample in shares[rank]]


def has_reported_a_step(history):
    steps = history.generations[-1].steps
    return steps and steps.last > steps.first


def undisturbed(folder, steps):
    folder.mkdir()
    record = Record(folder / "record")
    env = os.environ | {"RECORD": str(record.file), "STEPS": str(steps)}
    subprocess.run([sys.executable, SCRIPT], cwd=folder, env=env, check=True)
    ((_, samples),) = record.generations()
    return samples, torch.load(folder / "outputs/model.pt")


def distance(first, second):
    assert first.keys() == second.keys()
    return max((first[key] - second[key]).abs().max() for key in first)


@pytest.mark.thorough(most=3)
@pytest.mark.parametrize("most", [2, 3])
@pytest.mark.parametrize("cloud", ["aws"], indirect=True)
def test_a_group_that_shrinks_and_grows_trains_as_one_undisturbed_node_does(cloud, most, etrain):
    """The first node that is lost has a notice, and the second, of three, has none."""
    record = Record(etrain.folder / "record")
    project = etrain.project(
        SCRIPT.read_text(),
        launcher="torchrun",
        env={"RECORD": str(record.file)},
        params={"steps": 10**6, "pace": 0.1},  # the `resume` below lowers the steps
        resources={"regions": ["us-east-2"], "instance_type": "g4dn.xlarge"},
        metric={"name": "score", "goal": "min"},
    )
    run = etrain.launch(project, nodes=f"1..{most}")
    run.until(lambda _: record.trains_on(most))

    cloud.set_capacity("*", 0)
    cloud.preempt(run.history.generations[-1].nodes[0], notice=30)
    run.until(lambda _: record.trains_on(most - 1))
    run.until(has_reported_a_step)  # the ledger is behind the script's own record
    assert run.status()["steps_lost"] == 0

    unwarned = None
    if most == 3:
        unwarned = len(record.generations()) - 1
        cloud.preempt(run.history.generations[-1].nodes[1], notice=0)
        run.until(lambda _: record.trains_on(1))
    cloud.set_capacity("*", None)
    run.until(lambda _: record.trains_on(most))

    etrain("pause", run.id)
    assert cloud.leftovers() == []
    last = max(record.generations()[-1][1]) + 5
    etrain("resume", run.id, "--detach", f"--set=params.steps={last}", "--set=resources.nodes=1")
    status = run.wait()
    assert (status["step"], status["preemptions"]) == (last, most - 1) and cloud.leftovers() == []

    samples, weights = undisturbed(etrain.folder / "undisturbed", last)
    generations = record.generations()
    for number, ((_, before), (_, after)) in enumerate(pairwise(generations)):
        assert min(after) == max(before) + 1 or number == unwarned
    assert all(seen == samples[n] for _, steps in generations for n, seen in steps.items())
    finished = {n for _, steps in generations for n in steps}
    for (number, step), seen in record.interrupted().items():  # the survivor finishes it alone
        assert number == unwarned and step == max(generations[number][1]) + 1
        assert set(seen) <= set(samples[step])
        finished.add(step)
    assert finished == samples.keys()

    losses = etrain.series(run.history.trials[0], "loss")
    assert [step for step, _, _ in losses] == list(samples)

    etrain("fetch", run.id, "latest")
    assert distance(torch.load(etrain.folder / "latest/outputs/model.pt"), weights) < 1e-9
    assert distance(torch.load(etrain.folder / "latest/checkpoint.pt")["model"], weights) < 1e-9
    assert etrain.json("fetch", run.id, "best", "--checkpoint", "best")["step"] == 3
    best = torch.load(etrain.folder / "best/checkpoint.pt")["model"]
    assert distance(best, torch.load(f"{record.file}.best")) == 0
