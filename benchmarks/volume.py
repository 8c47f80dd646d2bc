"""Ten times the log, the metric points and the checkpoint: stored by a run, and read back.

python -m benchmarks.volume          # or with `flood`: only a script that prints 1 GB
"""

import sys
import threading
import time
from contextlib import suppress

import psutil

from benchmarks import bench
from benchmarks.bench import show

FACTOR = 10
LINES = "for n in range({count}): print(f'{{n:099}}')"
POINTS = "for n in range({count}): print('step', n, 'loss', 1 / (n + 1))"
CHECKPOINT = """import os
with open(os.environ["ETRAIN_CHECKPOINT_DIR"] + "/state", "wb") as file:
    for _ in range({count}):
        file.write(os.urandom(1024) * 1024)
"""
FLOOD = """import os, time
began = time.monotonic()
for _ in range(10_000):
    print(("x" * 99 + "\\n") * 1000, end="", flush=True)
seconds = time.monotonic() - began
time.sleep(5)
print(seconds, os.fstat(1).st_blocks * 512)
"""
METRIC = {"name": "loss", "goal": "min", "regex": r"step (?P<step>\d+) loss (?P<value>\S+)"}


def printed(etrain, *arguments):
    with etrain.start(*arguments) as process:
        return sum(1 for _ in process.stdout)


def fetched(etrain, identity):
    etrain("fetch", identity, "result")
    return (etrain.folder / "result/checkpoint/state").stat().st_size // 2**20


CASES = {
    "log lines of 100 bytes": (25_000, LINES, {}, lambda e, run: printed(e, "logs", run)),
    "metric points": (
        25_000,
        POINTS,
        {"metric": METRIC},
        lambda e, run: printed(e, "metrics", run, "--csv"),
    ),
    "MiB of checkpoint": (200, CHECKPOINT, {}, fetched),
}


def cost(work):
    """Its result, its seconds, and the most megabytes that any process of etrain's held."""
    peaks, done, before = [0.0], threading.Event(), set(psutil.pids())

    def watch():
        while not done.wait(0.05):
            for pid in set(psutil.pids()) - before:
                with suppress(psutil.Error, OSError, StopIteration):
                    if "elastictrain" in " ".join(psutil.Process(pid).cmdline()):
                        peaks.append(bench.peak_megabytes(pid))

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    result = work()
    done.set()
    return result, time.perf_counter() - began, max(peaks)


def measure(count, script, settings, read_back):
    with bench.user() as etrain:
        file = etrain.project(script.format(count=count), **settings)
        status, *storing = cost(lambda: etrain.launch(file).wait())
        found, *reading = cost(lambda: read_back(etrain, status["id"]))
    assert found >= count, f"only {found} of {count} came back"
    return *storing, *reading


def flood():
    with bench.user() as etrain:
        status, _, memory = cost(lambda: etrain.launch(etrain.project(FLOOD)).wait())
        lines = [line["text"] for line in etrain.json("logs", status["id"], "--rank", 0)]
    seconds, on_disk = map(float, lines[-1].split())
    show("Printing 1 GB", seconds)
    show("The log that is kept", sum(len(line) + 1 for line in lines) / 1e6, unit="MB")
    show("On the node's disk, 5 s later", on_disk / 1e6, unit="MB")
    show("The most memory of any of etrain's processes", memory, unit="MB")


def main():
    kept = True
    for name, (count, *case) in CASES.items():
        print(f"{count:,} and {FACTOR * count:,} {name}")
        titles = [(verb, unit) for verb in ("launch to success", "reading") for unit in ("s", "MB")]
        rows = zip(titles, measure(count, *case), measure(FACTOR * count, *case), strict=True)
        for (title, unit), small, large in rows:
            show(f"    {title}: {small:.2f} {unit}, and", large, small, unit)
            kept &= large <= FACTOR * small
    return int(not kept)


if __name__ == "__main__":
    sys.exit(flood() if sys.argv[1:] == ["flood"] else main())
