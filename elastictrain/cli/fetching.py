"""`etrain fetch`."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from elastictrain.cli.common import Desk, print_json
from elastictrain.errors import BadInput, Failure
from elastictrain.records import History
from elastictrain.report import marks, text
from elastictrain.storage import commits, layout, transfer
from elastictrain.storage.bucket import Bucket, inside
from elastictrain.storage.commits import Commit, Manifest

RECEIPT = ".fetched.json"


def fetch(desk: Desk, history: History, folder: Path | None, which: str, trial: int | None) -> None:
    experiment = history.experiment
    if trial is None and history.trials:
        trial = marks.ranked(history)[0].number
    number = history.trial(trial or 0).number
    if which not in ("latest", "best"):
        raise BadInput(f"--checkpoint takes latest or best, not {which}.")
    bucket = desk.bucket(experiment)
    head = commits.head(bucket, number)
    choices = _choices(history, list(head.kept) if head else [], which)
    prefixes = layout.all_outputs(number)
    if not choices and not any(map(bucket.sizes, prefixes)):
        raise Failure(
            f"{experiment.id} has saved nothing{'' if experiment.at_rest else ' yet'}. What a "
            "script writes is kept only in `checkpoint.dir` or $ETRAIN_OUTPUT_DIR."
        )
    if folder is None:
        folder = Path(text.folder_name(experiment))
        folder.mkdir(exist_ok=True)
        (folder / ".etrainignore").write_text("*\n")  # or the next launch would ship it
    (folder / "outputs").mkdir(parents=True, exist_ok=True)
    with desk.console.status("Fetching"):
        count = transfer.download_folder(bucket, prefixes, folder / "outputs")
        manifest = _restore(desk, bucket, number, choices, folder) if choices else None
        file = _export(folder, manifest.path) if manifest and manifest.path else None
    if len(history.trials) > 1:
        desk.say(f"Trial {number}")
    desk.say(f"{folder / 'outputs'}: {text.counted(count, 'file')}")
    step = manifest.commit.step if manifest and manifest.commit else None
    if manifest:
        size = text.size(sum(file.size for file in manifest.files))
        at = "" if step is None else f", step {step:,}"
        desk.say(f"{folder / 'checkpoint'}: checkpoint {manifest.number}{at}, {size}")
    if file:
        desk.say(f"{file}: the same, for torch.load")
    if desk.as_json:
        paths = {"outputs": folder / "outputs", "checkpoint": manifest and folder / "checkpoint"}
        print_json(
            {k: v and str(v) for k, v in (paths | {"file": file}).items()}
            | {"step": step, "trial": number}
        )


def _choices(history: History, kept: list[Commit], which: str) -> list[Commit]:
    if which == "latest":
        return kept[::-1]
    if not (metric := history.experiment.settings["metric"]):
        raise BadInput("`best` needs a `metric` in exp.yaml. Use --checkpoint latest.")
    if not (best := commits.best(kept, metric["goal"])):
        raise Failure(f"No checkpoint has a {metric['name']} yet. Use --checkpoint latest.")
    return [best]


def _restore(
    desk: Desk, bucket: Bucket, trial: int, choices: list[Commit], folder: Path
) -> Manifest:
    for commit in choices:
        manifest = commits.read(bucket, trial, commit.number)
        names = [file.name for file in manifest.files]
        earlier = json.loads((folder / RECEIPT).read_text()) if (folder / RECEIPT).exists() else []
        (folder / RECEIPT).write_text(json.dumps([*earlier, *names]))
        try:
            transfer.restore(bucket, manifest.files, folder / "checkpoint")
        except transfer.Damaged as error:
            desk.say(f"Checkpoint {commit.number} cannot be used: {error}.", "yellow")
            continue
        # What an earlier fetch brought would mix with this checkpoint. Nothing else is removed.
        for name in set(earlier) - set(names):
            (stale := inside(folder / "checkpoint", name)).unlink(missing_ok=True)
            with suppress(OSError):
                stale.parent.rmdir()
        (folder / RECEIPT).write_text(json.dumps(names))
        return manifest
    raise Failure("No whole checkpoint was found. If it is still training, try again.")


def _export(folder: Path, path: str) -> Path:
    source, file = inside(folder / "checkpoint", path), folder / "checkpoint.pt"
    command = [sys.executable, "-P", "-m", "elastictrain.train.export", str(source), str(file)]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise Failure(f"{source} is here, but {file} could not be made:\n{result.stderr[-1000:]}")
    return file
