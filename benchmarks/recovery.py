"""Paid seconds between two steps when a node is lost, beside torchrun's own.

python -m benchmarks.recovery
"""

import time
from functools import partial
from itertools import pairwise
from statistics import mean, median

from benchmarks import bench
from benchmarks.bench import Steps, show

REPLACEMENT_SECONDS = 60
STEADY_SECONDS = 15
REPEATS = 3
TUNED = "keep_alive_interval=1,keep_alive_max_attempt=2,heartbeat_timeout=1,last_call_timeout=1"


def elastic_torchrun(tuned):
    with bench.scratch() as folder:
        steps = Steps(folder)
        common = [
            "--nnodes=1:2",
            "--max-restarts=9",
            "--rdzv-backend=c10d",
            "--local-addr=127.0.0.1",
        ]
        common += [f"--rdzv-endpoint=127.0.0.1:{bench.free_port()}"]
        common += ["--monitor-interval=0.1"] * tuned
        settings = [f"is_host={host}" + f",{TUNED}" * tuned for host in (1, 0)]
        launchers = [bench.torchrun(steps, *common, f"--rdzv-conf={one}") for one in settings]
        try:
            steps.first(2)
            time.sleep(2)
            lost_at = time.time()
            bench.kill(launchers[1])
            return steps.pause_before(steps.first(1, after=lost_at))
        finally:
            bench.kill(launchers[0])


def etrain_loses_a_node(notice):
    """The pause, and the seconds that it trained between the warning and the pause."""
    with bench.user() as etrain:
        steps, slow = Steps(etrain.folder), etrain.folder / "slow"
        setup = f"[ ! -e {slow} ] || sleep {REPLACEMENT_SECONDS}"
        file = bench.project(etrain, steps, setup=setup, checkpoint={"every": "5s"})
        run = etrain.launch(file, nodes="1..2")
        steps.first(2)
        slow.touch()
        time.sleep(STEADY_SECONDS)
        etrain("preempt", run.id, "--node", 1, "--notice", f"{notice}s")
        warned_at = time.time()
        second = run.until(lambda history: history.generations[1:])[0]
        resumed_at = steps.first(len(second.nodes), after=second.began_at)
        pause = steps.pause_before(resumed_at)
        return pause, resumed_at - pause - warned_at


def launch_to_first_step(etrain, steps, file):
    began = time.time()
    run = etrain.launch(file)
    seconds = steps.first(2, after=began) - began
    etrain("cancel", run.id)
    return seconds


def compare(name, work, repeats=REPEATS):
    """Each try lies between two cold starts, because a shared machine's speed drifts."""
    colds, times = [bench.cold_torchrun()], []
    for _ in range(repeats):
        times.append(work())
        colds.append(bench.cold_torchrun())
    ratios = [seconds / mean(pair) for seconds, pair in zip(times, pairwise(colds), strict=True)]
    show(name, median(times), median(times) / median(ratios))
    print(f"    {min(ratios):.2f} to {max(ratios):.2f} × a cold start of {median(colds):.2f} s")


def main():
    trained = []

    def pause_for_a_notice():
        pause, seconds = etrain_loses_a_node(notice=120)
        trained.append(seconds)
        return pause

    compare("Sudden loss: etrain", lambda: etrain_loses_a_node(notice=0)[0])
    compare("Sudden loss: elastic torchrun, tuned", lambda: elastic_torchrun(tuned=True), 1)
    compare("Sudden loss: elastic torchrun, default", lambda: elastic_torchrun(tuned=False), 1)
    compare(f"A notice, and a replacement in {REPLACEMENT_SECONDS} s", pause_for_a_notice)
    show("    trained during the notice", median(trained))
    with bench.simulated_cloud("aws"), bench.user("aws") as etrain:
        steps = Steps(etrain.folder)
        file = bench.project(etrain, steps, resources={"nodes": 2})
        etrain("image", "build", file, "--cloud", "aws", "--yes")
        launch = partial(launch_to_first_step, etrain, steps, file)
        compare("Launch to first step, simulated AWS, baked image", launch)


if __name__ == "__main__":
    main()
