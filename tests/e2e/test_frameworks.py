"""TensorFlow's workers, and a tracker's runs, across lost nodes."""

import json
import re
from pathlib import Path

import pytest

from tests.agent.setup import wandb_server
from tests.train.keras_script import TENSORFLOW_PYTHON

LOGS_TO_WANDB = """
import os, pathlib, time, wandb
with wandb.init() as run:
    run.log({"resumed": run.resumed})
with wandb.init() as run:
    run.log({"resumed": run.resumed})
pathlib.Path(os.environ["ETRAIN_CHECKPOINT_DIR"], "state").write_text(str(time.time()))
while not os.path.exists(os.environ["GATE"]):
    time.sleep(0.05)
"""


def test_an_unchanged_script_goes_on_in_its_wandb_runs_on_the_next_node(etrain, tmp_path):
    with wandb_server.serve(tmp_path) as server:
        run = etrain.launch(etrain.project(LOGS_TO_WANDB, env=server.variables))
        first = run.training()
        etrain("preempt", run.id, "--notice", "0s")
        run.training(after=first)
        run.finish()
    logged = {name: [row["resumed"] for row in one["history"]] for name, one in server.runs.items()}
    assert logged == {f"{run.id}-0": [False, True], f"{run.id}-0-2": [False, True]}


def test_the_users_tf_config_wins(etrain):
    script = "import os; print('config:', os.environ['TF_CONFIG'])"
    run = etrain.launch(etrain.project(script, env={"TF_CONFIG": "{}"}), nodes=2)
    run.wait()
    assert re.findall(r"config: (.*)", run.logs()) == ["{}", "{}"]


def results(run):
    return [json.loads(text) for text in re.findall(r"result: (.*)", run.logs())]


@pytest.mark.thorough
@pytest.mark.timeout(900)  # it starts TensorFlow five times, one after another
def test_keras_on_two_workers_survives_a_notice_and_the_loss_of_either(etrain):
    script = Path(__file__).with_name("keras_workers.py").read_text()
    settings = {"python": str(TENSORFLOW_PYTHON), "checkpoint": {"every": "10 steps"}}
    file = etrain.project(script, env={"KERAS_HOME": str(etrain.folder / "keras")}, **settings)
    run = etrain.launch(file, nodes=2)
    generation = run.training()
    for node, notice in ((1, "120s"), (1, "0s"), (0, "0s")):
        etrain("preempt", run.id, "--node", node, "--notice", notice)
        generation = run.training(after=generation)
    status = run.finish()
    assert (status["step"], status["preemptions"], status["warnings"]) == (400, 3, [])
    ended = [generation.result for generation in run.history.generations]
    assert ended == ["stopped", "preempted", "preempted", "succeeded"]

    alone = etrain.launch(file, nodes=1)
    alone.wait()
    ((replicas, *expected),) = results(alone)
    assert replicas == 1 and results(run) == [pytest.approx([2, *expected], abs=1e-3)] * 2
