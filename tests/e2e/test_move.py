"""`resume --cloud` moves a paused run with all that it has stored."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from elastictrain.api import copies, move, resume
from elastictrain.api.workspace import Workspace
from elastictrain.common.errors import Failure
from elastictrain.storage import bucket, copy
from tests.e2e.test_search import all_saved, search
from tests.e2e.test_slurm import Cluster

SCRIPT = Path(__file__).with_name("weights_script.py")


def project(etrain, *pauses, **settings):
    samples = etrain.folder / "samples"
    samples.mkdir()
    (samples / "values.txt").write_text("0.5 -1 2 0.25")
    return etrain.project(
        SCRIPT.read_text(),
        run=" ".join(["train.py --pause-at", *map(str, pauses)]),
        checkpoint={"dir": "out", "pattern": "state.json", "resume_args": "--resume {checkpoint}"},
        metric={"name": "loss", "goal": "min", "regex": r"loss (\S+)"},
        data={"samples": str(samples)},
        **settings,
    )


def pause_at(etrain, run, step, commits):
    run.until(lambda _: len(run.checkpoints) >= commits and f"step {step} " in run.logs())
    etrain("pause", run.id)


def check_result(etrain, run, *starts):
    """The weights are an undisturbed run's, and the logs and metrics have every step once."""
    environment = os.environ | {"ETRAIN_OUTPUT_DIR": str(etrain.folder)}
    subprocess.run([sys.executable, SCRIPT], cwd=etrain.folder, env=environment, check=True)
    etrain("fetch", run.id, "got")
    weights = (etrain.folder / "got/outputs/weights.json").read_text()
    assert weights == (etrain.folder / "weights.json").read_text()
    logs = run.logs()
    assert [int(w.split()[0]) for w in logs.split("starts at step ")[1:]] == [0, *starts]
    assert all(logs.count(f"step {step} loss") == 1 for step in range(1, 41))
    assert len(etrain.series(run.history.trials[0], "loss")) == 40


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("cloud", ["ssh"], indirect=True)
def test_a_run_moves_from_ssh_to_aws_to_gcp_and_ends_with_the_same_weights(etrain, cloud, aws, gcp):
    gcp.make_quotas_ample()
    run = etrain.launch(project(etrain, 10, 20, limits={"budget": 50}))
    pause_at(etrain, run, 10, 1)
    first = run.bucket

    refused = etrain("resume", run.id, "--cloud", "aws", input="n\n", status=1).stdout
    assert "Price" in refused and "Transfer" in refused and "a budget of $50" in refused
    assert aws.launched == 0 and run.history.experiment.cloud == "ssh"

    etrain("resume", run.id, "--cloud", "aws", "--yes", "--detach")
    assert run.bucket.url.startswith("s3://") and not first.sizes("")
    pause_at(etrain, run, 20, 2)
    second, spent = run.bucket, run.status()["cost_usd"]

    plan = etrain("resume", run.id, "--cloud", "gcp", "--yes", "--detach").stdout
    assert "on top of the budget" in " ".join(plan.split()) and "Spent" in plan
    status = run.wait()
    assert status["cloud"] == "gcp" and status["cost_usd"] > spent > 0
    assert not second.sizes("") and not aws.leftovers() and not gcp.leftovers()
    check_result(etrain, run, 10, 20)
    etrain.close()


@pytest.mark.thorough
@pytest.mark.parametrize("cloud", ["aws"], indirect=True)
def test_a_run_with_a_controller_moves_to_slurm_and_every_command_follows(etrain, cloud, slurm):
    run = etrain.launch(project(etrain, 10, supervisor="cloud"))
    pause_at(etrain, run, 10, 1)
    cluster, first, spent = Cluster(slurm, etrain), run.bucket, run.status()["cost_usd"]
    command = "resume", run.id, "--cloud=slurm", "--yes", "--detach"
    assert "supervisor" in etrain(*command, status=2).stderr
    etrain(*command, "--set=supervisor=local", "--set=resources.gpus=0")
    assert run.wait()["cloud"] == "slurm"
    check_result(etrain, run, 10)
    assert etrain.json("cost", run.id)["cost_usd"] == pytest.approx(spent, rel=0.05) != 0
    assert not first.sizes("") and not cloud.leftovers()
    assert "orphan" not in etrain("gc").stdout
    etrain("rm", run.id, "--yes")
    cluster.assert_nothing_is_left()
    assert not files(cluster.folder / "bucket" / run.id)


@pytest.fixture
def paused(etrain):
    run = etrain.launch(project(etrain, 10, 20, storage=str(etrain.folder / "old")))
    pause_at(etrain, run, 10, 1)
    return run


def test_a_move_that_is_cut_off_loses_nothing_and_can_be_repeated(etrain, paused, monkeypatch):
    run, old, new = paused, etrain.folder / "old", etrain.folder / "new"
    odd = "trials/0/outputs/first/a b%20#é?.txt"
    run.bucket.put(odd, b"first")
    run.bucket.put("trials/0/outputs/first/large", large := os.urandom(bucket.CHUNK + 1))
    stored, workspace = run.bucket.sizes(""), Workspace(home=etrain.home)

    def cut_off(owner, name, error):
        def fail(*arguments):
            raise error

        with monkeypatch.context() as patch, pytest.raises((Failure, KeyboardInterrupt)) as raised:
            patch.setattr(owner, name, fail)
            move.move(workspace, run.id, "local", [f"storage={new}"])
        assert run.history.experiment.state == "paused" and run.bucket.sizes("") == stored
        return str(raised.value)

    assert "Repeat the command" in cut_off(bucket.Bucket, "upload_chunks", OSError("disk full"))
    cut_off(resume, "start", KeyboardInterrupt())

    # It goes on where it was, and changes a file without changing its size.
    with monkeypatch.context() as patch:
        patch.setattr(copies, "delete_others", lambda *arguments: [])
        resume.resume(workspace, run.id)
    pause_at(etrain, run, 20, 2)
    run.bucket.put(odd, b"later")
    stored = run.bucket.sizes("")
    cut_off(copy, "check_arrived", KeyboardInterrupt())

    with monkeypatch.context() as patch:  # cut off before the original is deleted
        patch.setattr(copies, "delete_others", lambda *arguments: [])
        move.move(workspace, run.id, "local", [f"storage={new}"])
    run.wait()
    assert run.bucket.get(odd) == b"later" and files(old)
    assert run.bucket.get("trials/0/outputs/first/large") == large
    check_result(etrain, run, 10, 20)
    etrain("rm", run.id, "--yes")
    assert not files(old) and not files(new)


KILLED_AT = """
import os, pkgutil, sys
from elastictrain.cli import main
owner, _, name = sys.argv.pop(1).rpartition(".")
die = lambda *arguments, **options: os.kill(os.getpid(), 9)
setattr(pkgutil.resolve_name(f"elastictrain.{owner}"), name, die)
main()
"""


@pytest.mark.thorough
def test_a_move_that_is_killed_at_each_stage_can_be_repeated(etrain, paused, ssh_hosts):
    host = ssh_hosts.add("lab")
    (etrain.home.path / "config.toml").write_text('[ssh]\nhosts = ["lab"]\n')
    command = ["resume", paused.id, "--cloud=ssh", "--detach"]
    for stage, cloud in [
        ("storage.copy.copy", "local"),
        ("storage.folders.bucket.FolderBucket.upload_chunks", "local"),
        ("storage.datasets.store.ChunkStore.verified", "local"),
        ("api.resume.start", "local"),
        ("supervisor.user_requests.submit", "local"),
        ("supervisor.spawn._start_with", "ssh"),
        ("api.copies.delete", "ssh"),
        ("storage.datasets.store.UploadedDatasets.release", "ssh"),
    ]:
        if stage.endswith("chunks"):
            paused.bucket.put("trials/0/outputs/first/large", bytes(bucket.CHUNK + 1))
        options = {"cwd": etrain.folder, "env": os.environ | etrain.env}
        done = subprocess.run([sys.executable, "-c", KILLED_AT, stage, *command], **options)
        assert (done.returncode, paused.history.experiment.cloud) == (-signal.SIGKILL, cloud), stage
    etrain(*command)
    assert not files(etrain.folder / "old")
    pause_at(etrain, paused, 20, 2)
    etrain("resume", paused.id, "--cloud=local", "--detach")
    paused.wait()
    check_result(etrain, paused, 10, 20)
    assert not files(host.home / ".etrain/bucket")


@pytest.mark.thorough
@pytest.mark.parametrize("cloud", ["ssh"], indirect=True)
def test_a_search_moves_with_each_trials_checkpoint(etrain, cloud):
    run = etrain.launch(search(etrain, [1, 2, 3], 2))
    run.until(all_saved(2))
    etrain("pause", run.id)
    etrain.gate.touch()
    etrain("resume", run.id, "--cloud=local", "--detach")
    assert [trial["state"] for trial in run.wait()["trials"]] == ["succeeded"] * 3
    assert [run.logs("--trial", n).count("starts at 0") for n in range(3)] == [1, 1, 1]
    left = {path.name for path in files(cloud.lab.home / ".etrain/bucket")}
    assert left <= {"server.json", "server.lock", "server.pem", "start.lock"}  # the server's own


@pytest.mark.thorough
@pytest.mark.parametrize("cloud", ["ssh"], indirect=True)
def test_a_failed_run_moves_from_held_nodes_with_its_starting_checkpoint(etrain, cloud):
    (start := etrain.folder / "start").mkdir()
    (start / "weights").write_text("pretrained")
    script = "import os; print('has', open('out/weights').read()); open(os.environ['GATE'])"
    job = {"checkpoint": {"dir": "out", "from": str(start)}, "limits": {"max_restarts": 0}}
    run = etrain.launch(etrain.project(script, **job), "--hold=1h")
    run.until(lambda history: history.experiment.held_until)
    shutil.rmtree(start)
    etrain.gate.touch()
    etrain("resume", run.id, "--cloud=local", "--detach")
    assert run.wait()["cloud"] == "local" and cloud.leftovers() == []
    assert run.logs().count("has pretrained") == 2


def test_a_move_to_another_name_of_the_same_folder_deletes_nothing(etrain, paused):
    workspace, alias = Workspace(home=etrain.home), etrain.folder / "alias"
    alias.symlink_to("old")
    here = paused.history.experiment
    there = replace(here, bucket=replace(here.bucket, url=alias.as_uri()))
    stored = paused.bucket.sizes("")
    move._copy(workspace, here, there, with_data=True)
    copies.record(workspace, here)
    assert copies.delete_others(workspace, there) == []
    assert paused.bucket.sizes("") == stored


def test_a_run_in_an_s3_store_moves_without_a_copy(etrain, store, ssh_hosts):
    ssh_hosts.add("lab")
    (etrain.home.path / "config.toml").write_text(f'[ssh]\nhosts = ["lab"]\n{store.table()}')
    run = etrain.launch(project(etrain, 10, storage=store.url))
    pause_at(etrain, run, 10, 1)
    plan = " ".join(etrain("resume", run.id, "--cloud", "ssh", "--detach").stdout.split())
    assert f"none: it stays in {store.url}" in plan and "`python`" in plan
    assert run.wait()["cloud"] == "ssh"
    check_result(etrain, run, 10)


def test_a_move_that_cannot_work_is_refused_before_anything_changes(etrain, paused):
    before, new = paused.history.experiment, f"--set=storage={etrain.folder / 'new'}"
    for arguments, message in [
        (["--cloud=asw"], "aws"),
        (["--cloud=aws,gcp"], "one name"),
        (["--set=resources.cloud=aws", "--set=storage=null"], "--cloud CLOUD"),
        (["--cloud=local", "--set=resources.cloud=aws", "--set=storage=null"], "differ"),
        (["--cloud=local", new, "--set=setup=true"], "--update"),
        (["--cloud=local", new, "--set=name=other"], "cannot change"),
    ]:
        assert message in etrain("resume", paused.id, *arguments, status=2).stderr
    stored, own = paused.bucket.sizes(""), etrain.folder / "old" / paused.id
    shutil.copytree(own, (backup := etrain.folder / "backup") / paused.id)
    for place, status, message in [(own, 2, "which a move deletes"), (backup, 1, "already")]:
        options = "--cloud=local", f"--set=storage={place}"
        assert message in " ".join(
            etrain("resume", paused.id, *options, status=status).stderr.split()
        )
    assert paused.bucket.sizes("") == stored and len(files(backup)) == len(stored)
    paused.bucket.delete(list(paused.bucket.sizes("trials/0/files")))
    assert "has lost" in etrain("resume", paused.id, "--cloud=local", new, status=1).stderr
    assert paused.history.experiment == before and not (etrain.folder / "new").exists()
