"""Jobs and their successors on a real cluster, with a line of shell in the place of the agent."""

import os
import shutil
import time

import pytest

from provisioners.errors import OutcomeUnknown, TryAgain
from provisioners.slurm import SlurmSettings
from provisioners.slurm.provisioner import Slurm
from provisioners.types import Bucket, LaunchRequest, MachineState, Requirements, Startup, Tags
from tests.cloud.waiting import until

pytestmark = pytest.mark.thorough

# Like a slow save, it ignores SIGTERM until the gate is opened.
SLOW_TO_STOP = """
trap '' TERM
touch "$ETRAIN_BATCH_FILES/continue"
echo "start $ETRAIN_BATCH_NODES" >>"$ETRAIN_FOLDER/log"
until rm "$ETRAIN_FOLDER/gate" 2>/dev/null; do sleep 0.1; done
echo "saved $ETRAIN_BATCH_NODES" >>"$ETRAIN_FOLDER/log"
"""


class Jobs:
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        self.slurm = Slurm(SlurmSettings("batch", folder=str(folder)))

    def launch(self, node):
        tags = Tags("ledger", node.rpartition("-")[0], node, int(time.time() + 3600))
        offer = self.slurm.offers(Requirements(()))[0]
        request = LaunchRequest(node, tags, offer, "", 1, "", Bucket("", ""))
        return self.slurm.launch_job([request], Startup(SLOW_TO_STOP, {"state": b""}, True))[0]

    def machines(self, experiment="a"):
        return {m.tags.node: m for m in self.slurm.machines("slurm", "ledger", experiment)}

    def log(self):
        file = self.folder / "log"
        return file.read_text().strip().replace(" \n", "\n").split("\n") if file.exists() else []

    def wait_for(self, line):
        until(lambda: line in self.log(), 120)

    def replace(self, program, script):
        """Put `script` first on the PATH. In it, $real is Slurm's program."""
        (folder := self.folder / "bin").mkdir(exist_ok=True)
        (folder / program).write_text(f"#!/bin/sh\nreal={shutil.which(program)}\n{script}\n")
        (folder / program).chmod(0o755)
        self._monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        return folder / program


@pytest.fixture
def jobs(slurm, tmp_path, monkeypatch):
    return Jobs(tmp_path, monkeypatch)


def test_a_preempted_job_queues_its_successor_at_once_which_waits_for_the_save(slurm, jobs):
    jobs.launch("a-1")
    jobs.wait_for("start a-1")
    node = jobs.machines()["a-1"].address
    slurm("sbatch", "--partition=urgent", f"--nodelist={node}", "--exclusive", "--wrap=true")
    until((jobs.folder / "jobs/ledger/a-1/2/notice").exists, 120)  # it runs, on the other node
    (jobs.folder / "gate").touch()
    jobs.wait_for("start a-1.2")
    assert jobs.log() == ["start a-1", "saved a-1", "start a-1.2"]
    assert "PREEMPTED" in jobs.machines()["a-1"].reason


def test_cleaning_up_after_a_killed_job_leaves_the_files_of_a_later_one(slurm, jobs):
    jobs.launch("a-1")
    jobs.wait_for("start a-1")
    for node, successor in (("a-1", "a-1.2"), ("a-1.2", "a-1.3")):
        job = jobs.machines()[node].job.id
        slurm("scancel", "--batch", "--signal=USR1", job)
        until(lambda: len(slurm.queue()) == 2, 120)
        if node == "a-1":
            slurm("scancel", "--full", "--signal=KILL", job)
        else:
            (jobs.folder / "gate").touch()
        jobs.wait_for(f"start {successor}")
    killed = jobs.machines()["a-1"]
    assert killed.state == MachineState.ENDING
    jobs.slurm.terminate(killed)
    assert jobs.machines()["a-1"].state == MachineState.GONE
    assert (jobs.folder / "jobs/ledger/a-1/files/continue").exists()


def test_a_failed_command_loses_no_job_and_each_experiment_lists_only_its_own(
    slurm, jobs, monkeypatch
):
    slurm("scontrol", "update", "PartitionName=batch", "State=DOWN")
    monkeypatch.setenv("SBATCH_ARRAY_INX", "1-3")
    jobs.launch("a-tuned-1")
    sbatch = jobs.replace("sbatch", '$real "$@"; echo "a fault of its own" >&2; exit 1')
    job = jobs.launch("a-1").job.id
    sbatch.unlink()

    squeue = jobs.replace("squeue", 'echo "a fault of its own" >&2; exit 1')
    with pytest.raises(OutcomeUnknown):
        jobs.launch("a-1")  # as after a crash of the supervisor
    with pytest.raises(TryAgain):
        jobs.machines()
    squeue.unlink()

    assert {node: m.job.id for node, m in jobs.machines().items()} == {"a-1": job}
    assert len(queue := slurm.queue()) == 2 and all(map(str.isdecimal, queue))


def test_a_node_that_is_listed_as_running_takes_commands_before_its_task_has_started(jobs):
    gate = jobs.folder / "task-may-start"
    wait = f"until [ -e {gate} ]; do sleep 0.1; done"
    jobs.replace("srun", f'case "$*" in *"job.sh node "*) {wait} ;; esac; exec $real "$@"')
    jobs.launch("a-1")
    until(lambda: jobs.machines()["a-1"].state == MachineState.RUNNING, 120)
    with jobs.slurm.transport(jobs.machines()["a-1"]).run("echo hello") as stream:
        assert b"".join(iter(lambda: stream.recv(99), b"")).strip() == b"hello"
    assert jobs.log() == []
    gate.touch()
    jobs.wait_for("start a-1")
