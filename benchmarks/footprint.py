"""How quickly the command starts, and how much an install weighs.

python -m benchmarks.footprint    # the install needs the network
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import bench
from benchmarks.bench import show
from elastictrain.api.submit import stored
from elastictrain.records import Experiment, Node, NodeState, State, Trial, Version
from elastictrain.spec import Spec
from provisioners.types import Bucket, Market, Offer

EXPERIMENTS = 1000
REPEATS = 15
PARAMS = {"model": "resnet50", "optimizer": "adamw", "batch_size": 256, "epochs": 90, "seed": 0}
SPEC = Spec(name="run", run=("train.py",), workdir=Path(), metric={"name": "loss", "goal": "min"})


def fill(ledger):
    offer = Offer("aws", "us-east-1", "us-east-1a", "g6.xlarge", Market.SPOT, 0.3)
    done = {"state": State.SUCCEEDED, "wanted": State.SUCCEEDED}
    with ledger.transaction():
        for number in range(EXPERIMENTS):
            identity, at = f"e{number:06d}", time.time() - 3600 * number
            place = "aws", "account", Bucket("s3://bucket", "us-east-1"), None
            versions = (Version(1, at, "code", "setup"),)
            spec = SPEC.model_copy(update={"params": PARAMS | {"lr": 1 / (number + 1)}})
            ledger.add(
                Experiment(
                    identity, "run", stored(spec), "ledger", *place, versions, at, at, **done
                )
            )
            ledger.add(Trial(identity, 0, step=1000, metric=1 / (number + 1)))
            for index in range(3):
                ended = {"state": NodeState.TERMINATED, "ended_at": at + 600}
                ledger.add(Node(f"{identity}-{index}", identity, "", offer, 200, at, at, **ended))


def start_up(python):
    with bench.user() as etrain:
        fill(etrain.ledger)
        etrain.command = [python.with_name("etrain")]
        imports = [python, "-c", "import typer, sqlite_utils, rich.table"]
        works = {
            "Importing typer, sqlite_utils and rich.table": lambda: subprocess.run(
                imports, capture_output=True
            ),
            f"etrain status, with {EXPERIMENTS:,} finished experiments": lambda: etrain("status"),
            "etrain --help": lambda: etrain("--help"),
        }
        times = {name: [] for name in works}
        for _ in range(REPEATS):
            for name, work in works.items():
                began = time.perf_counter()
                work()
                times[name].append(time.perf_counter() - began)
    baseline = median(next(iter(times.values())))
    for name, seconds in times.items():
        show(name, median(seconds), baseline)


def install(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet"]
    subprocess.run([*pip, Path(__file__).parents[1]], check=True, capture_output=True)
    blocks = sum(path.lstat().st_blocks for path in folder.rglob("*"))
    show("An install without torch, on disk", blocks * 512 / 2**20, unit="MiB")


if __name__ == "__main__":
    with bench.scratch() as venv:
        install(venv)
        start_up(venv / "bin/python")  # beside torch, sqlite_utils would import numpy too
