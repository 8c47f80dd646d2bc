"""Runs on a real Slurm cluster, through scancel, time limits, and times without a supervisor."""

import json
import re
import shutil
import time

import psutil
import pytest

from elastictrain.records import State
from elastictrain.storage import checkpoints
from tests.cloud.waiting import until
from tests.e2e.user import TIMEOUT


class Cluster:
    """The cluster, and what a user who is logged in to it can see of etrain's jobs."""

    def __init__(self, slurm, etrain):
        self.slurm, self.etrain, self.folder = slurm, etrain, etrain.folder / "shared folder"
        etrain.cloud, diagnosis = "slurm", etrain.diagnosis
        etrain.diagnosis = lambda: "\n".join([diagnosis(), self._outputs()])
        self.configure()

    def _outputs(self):
        return "\n".join(f"{p}:\n{p.read_text()}" for p in self.folder.glob("jobs/*/*/*/output"))

    def configure(self, **settings):
        settings = {"partition": "batch", "folder": str(self.folder)} | settings
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        (self.etrain.home.path / "config.toml").write_text("\n".join(["[slurm]", *lines]))

    def project(self, **settings):
        """Slurm hands out GPUs, but the script must not look for them."""
        return self.etrain.project(env={"CUDA_VISIBLE_DEVICES": ""}, **settings)

    def until(self, condition):
        try:
            return until(condition, TIMEOUT, pause=0.5)
        except AssertionError as error:
            raise AssertionError(self.etrain.diagnosis()) from error

    def running(self):
        (job,) = self.until(lambda: self.slurm.queue("--states=running"))
        return job

    def set_partition(self, state):
        self.slurm("scontrol", "update", "PartitionName=batch", f"State={state}")

    def near_time_limit(self, job, minutes=5):
        """Slurm warns the job at its next check, within 30 s."""
        self.slurm("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")

    def warn(self, job):
        """Send the warning of a time limit without that wait."""
        self.slurm("scancel", "--batch", "--signal=USR1", job)

    def wait_for_commit(self, run, generation):
        """Reads the bucket, so it needs no supervisor."""

        def found():
            manifests = checkpoints.since(run.bucket, 0, 0)
            return any(one.commit and one.generation == generation for one in manifests)

        self.until(found)

    def assert_nothing_is_left(self):
        assert self.slurm.queue() == []
        patterns = "*/files", "*/*/[0-9]*", "*/*/deleted-*", "running/*"
        self.until(lambda: not [p for one in patterns for p in self.folder.glob(f"jobs/*/{one}")])


@pytest.fixture
def cluster(slurm, etrain):
    yield Cluster(slurm, etrain)
    etrain.close()


def first_steps(run):
    return [int(step) for step in re.findall(r"rank 0 of \d starts at step (\d+)", run.logs())]


def test_a_two_node_run_outlives_scancel_and_a_time_limit(cluster, etrain):
    # It exits with 0 on SIGTERM, which must not pass for the end of training.
    run = etrain.launch(cluster.project(run="train.py --save-on-term"), nodes=2)
    first = run.training(nodes=2)
    job = cluster.running()
    assert cluster.slurm("squeue", "-h", "-o%D %l %b") == "2 4:00:00 gres:gpu:1"
    seen = etrain("ssh", run.id, "--node", 1, "echo $CUDA_VISIBLE_DEVICES; env | grep ^SLURM")
    assert [line.partition("=")[0] for line in seen.stdout.split()] == ["0", "SLURM_CONF"]

    cluster.slurm("scancel", job)
    second = run.training(after=first, nodes=2)
    cluster.near_time_limit(cluster.running())
    run.training(after=second, nodes=2)
    status = run.finish()

    assert [g.result for g in run.history.generations] == ["stopped", "stopped", "succeeded"]
    steps = first_steps(run)
    assert len(steps) == 3 and steps == sorted(set(steps))
    names = [node["id"].removeprefix(f"{run.id}-") for node in status["nodes"]]
    assert names == ["1", "2", "3", "4", "3.2", "4.2"]
    assert (status["preemptions"], status["cost_usd"]) == (4, 0)
    cluster.assert_nothing_is_left()


def test_with_the_laptop_off_a_job_starts_and_its_successor_trains_on(cluster, etrain):
    cluster.set_partition("DOWN")
    project = cluster.project(secrets=["TOKEN"], setup='test "$TOKEN" = s3cret')
    run = etrain.launch(project, nodes=2, env={"TOKEN": "s3cret"})
    run.until(lambda history: "PartitionDown" in (history.experiment.reason or ""))
    status = run.status()
    assert status["state"] == "queued"
    assert re.fullmatch(r"Job \d+ is pending: PartitionDown", status["reason"])
    run.kill_supervisor()

    cluster.set_partition("UP")
    cluster.wait_for_commit(run, generation=1)
    cluster.near_time_limit(cluster.running())
    cluster.wait_for_commit(run, generation=2)
    job = cluster.running()
    assert run.history.generations == ()

    run.status()  # which starts a supervisor, without the secret
    run.until(lambda history: len(history.generations) == 2)
    run.until(lambda history: history.experiment.state == State.RUNNING)
    assert cluster.slurm.queue() == [job]
    run.kill_supervisor()
    etrain.gate.touch()
    cluster.until(lambda: not cluster.slurm.queue())
    cluster.assert_nothing_is_left()

    run.wait()
    history = run.history
    old, new = [(f"{run.id}-1{job}", f"{run.id}-2{job}") for job in ("", ".2")]
    assert [(g.nodes, g.result) for g in history.generations] == [
        (old, "stopped"),
        (new, "succeeded"),
    ]
    assert [node.end_reason for node in history.nodes] == [
        *["preempted"] * 2,
        *["ended itself"] * 2,
    ]
    before, after = history.generations
    times = [history.nodes[0].began_at, before.began_at, before.ended_at, history.nodes[2].began_at]
    assert sorted([*map(int, times), after.began_at]) == [*map(int, times), after.began_at]
    assert history.nodes[2].ready_at <= after.began_at
    assert {checkpoint.generation for checkpoint in run.checkpoints} == {1, 2}
    assert first_steps(run)[1] > 0


@pytest.mark.parametrize(
    ("command", "supervised"),
    [
        ("pause", False),
        pytest.param("cancel", False, marks=pytest.mark.thorough),
        pytest.param("pause", True, marks=pytest.mark.thorough),
        pytest.param("cancel", True, marks=pytest.mark.thorough),
    ],
)
def test_a_stop_takes_a_waiting_successor_out_of_the_queue(cluster, etrain, command, supervised):
    run = etrain.launch(cluster.project())
    run.training()
    if not supervised:
        run.kill_supervisor()
    cluster.set_partition("DOWN")
    cluster.warn(cluster.running())
    cluster.until(lambda: cluster.slurm.queue() == cluster.slurm.queue("--states=pending") != [])
    etrain(command, run.id)
    cluster.assert_nothing_is_left()
    trained, waited = run.history.nodes
    assert (waited.id, waited.end_reason) == (f"{trained.id}.2", "released")
    assert waited.billed_seconds(time.time()) == 0 < trained.billed_seconds(time.time())


@pytest.mark.thorough
def test_a_run_outlives_a_preemption_unattended_and_then_a_failed_node(cluster, etrain):
    run = etrain.launch(cluster.project(), nodes=2)
    run.training()
    run.kill_supervisor()
    cluster.slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    cluster.wait_for_commit(run, generation=2)
    run.status()
    second = run.training(after=run.history.generations[0])
    cluster.slurm("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=broken")
    run.until(lambda history: "is pending" in (history.experiment.reason or ""))
    cluster.slurm("scontrol", "update", "NodeName=n2", "State=RESUME")
    assert run.training(after=second).nodes[0] == f"{run.id}-1.3"
    assert run.finish()["preemptions"] == 4
    cluster.assert_nothing_is_left()


@pytest.mark.thorough
def test_a_shell_job_saves_when_only_the_task_is_signalled_as_under_cgroups(cluster, etrain):
    line = "RANK=0 WORLD_SIZE=1 python train.py --save-on-term; echo finished"
    file = cluster.project(run=line, launcher="shell", checkpoint={"dir": "out"})
    script = file.with_name("train.py")
    handler = "def leave(*_):\n"
    slow = f"{handler}    time.sleep(2)\n    print('saving on SIGTERM')\n"
    script.write_text(script.read_text().replace(handler, slow))
    run = etrain.launch(file)
    first = run.training()
    task = [f"{next(cluster.folder.glob('jobs/*/*/job.sh'))}", "node"]
    found = [p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[1:3] == task]
    min(found, key=psutil.Process.create_time).terminate()
    run.training(after=first)
    assert "saving on SIGTERM" in run.logs() and "\nfinished" not in run.logs()
    assert run.history.generations[0].result == "stopped"
    etrain("cancel", run.id)
    cluster.assert_nothing_is_left()


@pytest.mark.thorough
def test_scancel_stops_an_unattended_run_until_the_supervisor_returns(cluster, etrain):
    run = etrain.launch(cluster.project())
    first = run.training()
    run.kill_supervisor()
    cluster.slurm("scancel", cluster.running())
    cluster.until(lambda: not cluster.slurm.queue())
    cluster.assert_nothing_is_left()
    run.status()
    second = run.training(after=first)
    etrain("scale", run.id, 2)
    run.training(after=second, nodes=2)
    run.finish()
    cluster.assert_nothing_is_left()


@pytest.mark.thorough
def test_an_unattended_run_ends_at_max_time(cluster, etrain):
    run = etrain.launch(cluster.project(limits={"max_time": "80s"}))
    run.training()
    run.kill_supervisor()
    cluster.warn(cluster.running())
    cluster.wait_for_commit(run, generation=2)
    cluster.until(lambda: not cluster.slurm.queue())
    cluster.assert_nothing_is_left()
    assert "limits.max_time" in run.wait("paused")["reason"]
    history = run.history
    assert [node.end_reason for node in history.nodes[1:]] == ["expired"]
    assert history.generations[-1].ended_at <= history.experiment.created_at + 80


@pytest.mark.thorough
@pytest.mark.parametrize("supervised", [True, False])
def test_a_crashing_script_fails_and_leaves_no_job(cluster, etrain, supervised):
    cluster.set_partition("DOWN")
    project = cluster.project(run="train.py --crash-at 1", limits={"max_restarts": 1})
    run = etrain.launch(project, nodes=2)
    cluster.until(cluster.slurm.queue)
    if not supervised:
        run.kill_supervisor()
    cluster.set_partition("UP")
    cluster.until(lambda: not cluster.slurm.queue())
    assert "exited with status 1" in run.wait("failed")["reason"]
    assert [generation.result for generation in run.history.generations] == ["crashed"] * 2
    assert len(run.history.nodes) == (2 if supervised else 4)
    cluster.assert_nothing_is_left()


@pytest.mark.thorough
def test_a_search_runs_a_job_for_each_parallel_trial(cluster, etrain):
    search = {"space": {"x": [1, 2, 3]}, "method": "grid", "parallel": 2}
    metric = {"name": "loss", "goal": "min", "regex": r"loss (\S+)"}
    script = "import sys; print('loss', sys.argv[1])"
    project = cluster.project(script=script, run="train.py {x}", search=search, metric=metric)
    status = etrain.launch(project).wait()
    assert sorted(trial["metric"] for trial in status["trials"]) == [1, 2, 3]
    assert len(status["nodes"]) == 2
    cluster.assert_nothing_is_left()


@pytest.mark.thorough
def test_the_library_loses_no_step_to_scancel_or_to_an_unattended_time_limit(cluster, etrain):
    from tests.e2e.test_elastic import SCRIPT, Record

    record = Record(etrain.folder / "record")
    env = {"RECORD": str(record.file), "STEPS": "1000000", "CUDA_VISIBLE_DEVICES": ""}
    project = etrain.project(SCRIPT.read_text(), launcher="torchrun", env=env, params={"pace": 0.1})
    run = etrain.launch(project, nodes=2)

    def wait_for_generation(number):
        cluster.until(lambda: len(record.generations()) == number and record.trains_on(2))

    wait_for_generation(1)
    cluster.slurm("scancel", cluster.running())
    wait_for_generation(2)
    run.kill_supervisor()
    cluster.near_time_limit(cluster.running(), minutes=2)
    wait_for_generation(3)
    etrain("pause", run.id)
    steps = [step for _, samples in record.generations() for step in samples]
    assert steps == list(range(1, len(steps) + 1))
    assert [generation.result for generation in run.history.generations] == ["stopped"] * 3
    assert (run.status()["step"], run.status()["steps_lost"]) == (steps[-1], 0)
    cluster.assert_nothing_is_left()


@pytest.mark.thorough
def test_an_unattended_job_leaves_the_queue_after_max_time(cluster, etrain):
    other = cluster.slurm("sbatch", "--parsable", "--nodes=2", "--exclusive", "--wrap=sleep 999")
    run = etrain.launch(cluster.project(limits={"max_time": "30s"}))
    cluster.until(lambda: len(cluster.slurm.queue()) == 2)
    run.until(lambda history: history.nodes[0].machine)  # the reply of sbatch is in the ledger
    run.kill_supervisor()
    cluster.until(lambda: cluster.slurm.queue() == [other])
    cluster.slurm("scancel", other)
    assert "limits.max_time" in run.wait("paused")["reason"]
    assert [node.end_reason for node in run.history.nodes] == ["expired"]
    cluster.assert_nothing_is_left()


def test_a_run_is_submitted_through_one_connection_to_a_login_node(cluster, etrain, ssh_hosts):
    login = ssh_hosts.add("login")
    # The login node's user is this machine's root under another number, which Slurm lacks.
    as_root = "LD_PRELOAD=libuid_wrapper.so UID_WRAPPER=1 UID_WRAPPER_ROOT=1"
    for name in ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"):
        config = f"SLURM_CONF={cluster.slurm.env['SLURM_CONF']}"
        login.add_program(name, f'{config} {as_root} exec {shutil.which(name)} "$@"')
    cluster.configure(host="login", options=["--time=30", "--comment 'two words'"])
    run = etrain.launch(cluster.project(), env={"SLURM_CONF": "/dev/null"})
    run.training()
    assert cluster.slurm("squeue", "-h", "-o%l %k") == "30:00 two words"
    assert run.history.experiment.bucket.url.startswith("ssh://login/")
    etrain.gate.touch()
    run.until(lambda history: history.experiment.ended)
    assert run.wait()["checkpoints"] and first_steps(run) == [0]
    assert login.logins() == 1
    cluster.assert_nothing_is_left()


def test_what_slurm_cannot_run_is_refused_with_the_cure_and_leaves_nothing(
    cluster, etrain, ssh_hosts
):
    ssh_hosts.configure("away", "HostName 127.0.0.1", "Port 9")
    project = cluster.project()
    for settings, override, status, message in [
        ({"partition": "gpu"}, "nodes=1", 2, "Slurm has no partition gpu. Set `partition` under"),
        ({"host": "away"}, "nodes=1", 1, "Cannot reach away"),
        ({"options": ["-N 3"]}, "nodes=1", 1, "The number of nodes is `resources.nodes`"),
        ({"options": ["--nonsense"]}, "nodes=1", 1, "unrecognized option '--nonsense'"),
        ({}, "nodes=3", 1, "Slurm refuses the job (--partition=batch --nodes=3"),
        ({}, "gpus=A100:1", 2, "offers no A100:1. Its nodes have 4 × l4."),
    ]:
        cluster.configure(**settings)
        options = "--cloud=slurm", f"--set=resources.{override}"
        refused = etrain("launch", project, *options, status=status)
        assert message in " ".join(refused.stderr.split())
    assert not (etrain.ledger.experiments() or cluster.slurm.queue() or cluster.folder.exists())


@pytest.mark.thorough
def test_a_successor_reaches_another_store_without_a_supervisor(store, cluster, etrain):
    with (etrain.home.path / "config.toml").open("a") as config:
        config.write(f"\n{store.table()}")
    run = etrain.launch(cluster.project(storage=store.url))
    first = run.training()
    run.kill_supervisor()
    cluster.warn(cluster.running())
    cluster.wait_for_commit(run, first.number + 1)
    run.finish()
    cluster.assert_nothing_is_left()
