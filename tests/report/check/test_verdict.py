"""A script passes only on evidence that it went on, and none that starts again passes."""

import random
import re
from dataclasses import replace

import pytest

from elastictrain.common.protocol import Steps
from elastictrain.records import GenerationResult
from elastictrain.report.check.verdict import judge
from elastictrain.spec import Checkpoint, loading
from tests.report.check.rehearsals import SPEC, Save, rehearsal, run

SUCCEEDED, CRASHED = GenerationResult.SUCCEEDED, GenerationResult.CRASHED

# What each prints in one epoch of 40 steps, counted from 0. `noise` gives losses and times.


def bar(done, total, title=""):
    return f"{title}{done / total:4.0%}|██▍       | {done}/{total} [00:04<00:09,  9.81it/s]"


def nanogpt(epoch, noise):
    for step in range(40 * epoch, 40 * epoch + 40, 10):
        yield f"iter {step}: loss {noise():.4f}, time {90 * noise():.2f}ms, mfu -100.00%"
    yield f"step {40 * epoch + 40}: train loss {noise():.4f}, val loss {noise():.4f}"
    yield "saving checkpoint to out"
    yield Save("ckpt.pt")


def timm(epoch, noise):
    for step in (0, 20, 39):
        yield (
            f"Train: {epoch} [{step:4}/40 ({step / 40:4.0%})]  Loss: {noise():.2f} ({noise():.2f})"
            f"  Time: {noise():.3f}s,   31.20/s  (0.256s,   31.20/s)  LR: 1.000e-05"
        )
    yield f"Test: [   0/9]  Time: {noise():.3f} (0.101)  Loss:   {noise():.3f} ( 2.302)"
    yield Save("last.pth.tar")


def lightning(epoch, noise):
    for step in (0, 1, 17, 40):
        yield bar(step, 40, f"Epoch {epoch}: ")[:-1] + f", v_num=0, loss={noise():.3f}]"
    yield from (bar(step, 5, "Validation DataLoader 0: ") for step in (0, 2, 5))
    yield Save("last.ckpt")


def lightning_with_rich(epoch, noise):
    for step in (0, 18, 40):
        yield (
            f"\x1b[2KEpoch {epoch}/9  \x1b[38;5;237m━━━━━━╸━━━\x1b[0m {step}/40 \x1b[2m0:00:02 • "
            f"0:00:01\x1b[0m 11.84it/s loss: {noise():.3f}"
        )
    yield Save("last.ckpt")


def lightning_without_a_bar(epoch, noise):
    for step in (20, 40):
        yield Save(f"version_0/epoch={epoch}-step={40 * epoch + step}.ckpt")


def trainer(epoch, noise):
    yield from (bar(40 * epoch + step, 400) for step in (1, 3, 7, 12, 18, 23, 29, 34))
    logs = f"'loss': '{noise():.3f}', 'learning_rate': '4.97e-05', 'epoch': '{epoch + 1}'"
    yield bar(40 * epoch + 40, 400) + "{" + logs + "}"
    yield from (bar(step, 1, "Writing model shards: ") for step in (0, 1))
    yield Save(f"checkpoint-{40 * epoch + 40}/model.safetensors")


def accelerate(epoch, noise):
    yield f"12/29/2026 07:4{epoch}:{random.randint(10, 59)} - INFO - __main__ - Saving state"
    yield f"epoch {epoch}: {{'accuracy': {noise()}, 'f1': {noise()}}}"
    yield Save(f"epoch_{epoch}/model.safetensors")


def keras(epoch, noise):
    yield f"Epoch {epoch + 1}/10"
    for step in (1, 22, 40):
        yield (
            f"\x1b[1m{step:2}/40\x1b[0m \x1b[32m━━━━\x1b[0m\x1b[37m━━━━\x1b[0m \x1b[1m1s\x1b[0m "
            f"{int(20 * noise())}ms/step - loss: {noise():.4f}\b\b\b\b\b\b"
        )
    yield Save("latest.weights.h5")


def yolov5(epoch, noise):
    yield "      Epoch    GPU_mem   box_loss   obj_loss   cls_loss  Instances       Size"
    title = f"{epoch:9}/40         0G    {noise():.4f}    {noise():.4f}         41         64: "
    yield from (bar(step, 40, title) for step in (0, 1, 21, 40))
    yield from (bar(step, 4, "     Class     Images  Instances   mAP50: ") for step in (0, 4))
    yield Save("weights/last.pt")


def imagenet_example(epoch, noise):
    for step in (1, 21):
        yield f"Epoch: [{epoch}][{step:3}/40]\tTime  {noise():.3f}\tLoss {noise():.4e}"
    yield Save("checkpoint.pth.tar")


def detr(epoch, noise):
    for step in (0, 10, 20, 30, 39):
        yield f"Epoch: [{epoch}]  [{step:2}/40]  eta: 0:00:05  lr: 0.000100  loss: {noise():.4f}"
    yield f"Epoch: [{epoch}] Total time: 0:00:23 ({noise():.4f} s / it)"
    yield Save("checkpoint.pth")
    yield from (f"Test:  [{step}/2]  eta: 0:00:03  loss: {noise():.4f}" for step in (0, 1))


def epoch_headings(epoch, noise):
    yield f"Epoch {epoch + 1}"
    yield from (f"  batch {step} loss: {noise():.4f}" for step in (10, 20, 30, 40))
    yield Save()


def with_timestamps(epoch, noise):
    for step in range(40 * epoch + 10, 40 * epoch + 41, 10):
        clock = f"2026-12-29 08:{random.randint(10, 59)}:{random.randint(10, 59)},{step:03}"
        yield f"[{clock}] INFO global_step={step} time/step {noise():.2f} loss={noise():.3f}"
    yield Save()


def table(epoch, noise):
    for step in range(40 * epoch + 10, 40 * epoch + 41, 10):
        yield f"| {step:6} | {noise():8.4f} | {int(900 * noise())} | {step % 40}s |"
    yield Save()


def json_lines(epoch, noise):
    for step in range(4 * epoch, 4 * epoch + 4):
        yield f'{{"time": {1798530000 + step}, "loss": {noise()}, "n": {step}}}'
    yield Save()


SCRIPTS = [
    *(nanogpt, timm, lightning, lightning_with_rich, lightning_without_a_bar, trainer),
    *(accelerate, keras, yolov5, imagenet_example, with_timestamps, table, json_lines),
    *(detr, epoch_headings),
]
START = [
    "Namespace(epochs=10, max_steps=400, batch_size=8)",
    *(bar(done, 1000, "Map: ") for done in (0, 310, 1000)),
    *(f"Scanning labels: {'━' * n:─<8} {n}/8" for n in (1, 2, 4, 6, 8)),
    *(f"Step {number}/3: preparing" for number in (1, 2, 3)),
    bar(0, 400),
]


def output(script, epochs):
    return [item for epoch in epochs for item in script(epoch, lambda: random.uniform(1, 1.5))]


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("epochs", [2, 3, 6])
@pytest.mark.parametrize("read", [True, None])
def test_a_real_script_is_judged_by_its_output(script, epochs, read):
    random.seed(epochs)
    first = [*START, *output(script, range(epochs)), *output(script, [epochs])[:-1][:2]]
    claim = [*START, f"Resuming from step {40 * epochs}, epoch {epochs}"]

    def verdict(second):
        return judge(rehearsal(first, [*claim, *output(script, second)], read)).resumed

    assert verdict([epochs]) is True
    assert verdict([0]) is False
    assert verdict(range(epochs + 2)) is False  # it has overtaken the first run
    assert verdict([]) is None


@pytest.mark.parametrize("script", [detr, epoch_headings, timm, imagenet_example, keras, lightning])
def test_batches_may_count_anew_after_a_first_run_of_one_epoch(script):
    random.seed(0)

    def verdict(second):
        return judge(rehearsal(output(script, [0]), output(script, second))).resumed

    assert verdict([1]) is not False
    assert verdict([1, 2]) is True
    assert verdict([0]) is not True
    assert verdict([0, 1, 2]) is not True


def steps(*numbers, text="step {}"):
    return [text.format(number) for number in numbers]


def bars(*numbers):
    return [bar(number, 9000) for number in numbers]


def losses(start, *values):
    return [f"step {step} loss {value:.4f}" for step, value in enumerate(values, start)]


def saves(*numbers, name):
    return [Save(name.format(number)) for number in numbers]


FIRST = [*steps(1, 2, 3, 4, 5, 6), Save(), "step 7"]
FALLING = [*losses(1, 2.3, 2.1, 1.5, 0.9, 0.7, 0.6), Save()]
LONG = [*steps(*range(1, 101)), Save()]
CASES = {
    "it goes on": (FIRST, steps(7, 8), True),
    "it repeats the step of its save": (FIRST, steps(6, 7), True),
    "one line is enough": (FIRST, steps(7), True),
    "its first save is after one epoch": (["epoch 0", Save()], ["epoch 1", "epoch 2"], True),
    "ranks print in turn": ([*steps(1, 1, 2, 3, 2, 3, 4, 4), Save()], steps(5, 5, 6), True),
    "it began at `checkpoint.from`": ([*steps(901, 902, 903), Save()], steps(904, 905), True),
    "it goes back to `checkpoint.from`": ([*steps(901, 902, 903), Save()], steps(901), False),
    "it goes on within an epoch": (
        [*steps(1, 2, 3, text="batch {}/5"), Save()],
        steps(4, 5, 1, 2, text="batch {}/5"),
        True,
    ),
    "it shows the restored step, and then starts": (FIRST, steps(6, 1, 2), False),
    "a save within the first epoch shows nothing": (["Epoch 1", Save()], ["Epoch 1"], None),
    "it goes back to an old checkpoint": (LONG, steps(21, 22), None),
    "it goes back a little": (LONG, steps(91, 92), True),
    "only a setting has changed": (["start_epoch=0", Save()], ["start_epoch=3"], None),
    "it prints nothing": ([Save(), Save()], [Save()], None),
    "only the time has changed": (
        [*steps(1, 2, 3, text="12/29 07:40:0{} training"), Save()],
        steps(7, 8, text="12/29 07:40:0{} training"),
        None,
    ),
    "a clock with the word of a counter": (
        [*steps(1, 2, 3, text="last update 179853000{}"), Save()],
        steps(5, 6, 7, text="last update 179853000{}"),
        None,
    ),
    "a small clock with the word of a counter": (
        [*steps(5031, 5032, 5033, 5034, text="last update {}"), Save()],
        steps(5041, 5042, text="last update {}"),
        None,
    ),
    "random numbers that rise": ([*steps(926, 1500), Save()], steps(2100), None),
    "more random numbers": ([*steps(926, 1500, 1390), Save()], steps(2770, 5048), None),
    "it prints only a new best score": (
        [*steps(1, 2, 3, 4, text="best at epoch {}"), Save()],
        ["best at epoch 11"],
        None,
    ),
    "a bare number": ([*steps(1, 2, 3, text="{}"), Save()], steps(4, 5, 6, text="{}"), True),
    "a bare clock": ([*steps(31, 32, 33, text="{}"), Save()], steps(35, 36, 37, text="{}"), None),
    "a bare clock from 0": ([*steps(0, 1, 2, text="{}"), Save()], steps(7, 8, 9, text="{}"), None),
    "a rate that rises": (
        [*steps(1, 50, 70, text="{} tok/s"), Save()],
        steps(71, 72, 73, text="{} tok/s"),
        None,
    ),
    "the seconds since its start": (
        [*steps(1, 2, 3, text="elapsed: {}"), Save()],
        steps(1, 2, 3, text="elapsed: {}"),
        None,
    ),
    "it numbers the files that it loads": (
        [*steps(1, 2, 3, text="shard {}"), *steps(1, 2, 3, 4, text="{} 0.5"), Save()],
        [*steps(1, 2, 3, text="shard {}"), *steps(5, 6, 7, text="{} 0.5")],
        True,
    ),
    "no counter, and the same losses": (
        [*steps(2.31, 2.29, 2.32, 2.28, text="loss {}"), Save()],
        steps(2.31, 2.29, 2.32, text="loss {}"),
        False,
    ),
    "a faster bar from the start": ([*bars(0, 90, 200, 290), Save()], bars(0, 215, 420), False),
    "a bar that is too short to tell": ([*bars(0, 90, 180), Save()], bars(0, 175, 350), None),
    "a line every few seconds": ([*steps(100, 201, 300), Save()], steps(190, 380), False),
    "a line every few seconds, by chance evenly": ([*steps(2, 4), Save()], steps(3, 6), False),
    "a bar of the remaining steps": (
        [*(bar(n, 100) for n in range(9)), Save()],
        [bar(n, 92) for n in range(3)],
        None,
    ),
    "a step goes on, and the epochs start again": (
        [*(f"epoch {n} step {10 * n}" for n in (1, 2, 3)), Save()],
        ["epoch 1 step 40"],
        None,
    ),
    "the epochs go on, and a step that spans them starts again": (
        ["epoch 0 step 10", "epoch 0 step 20", Save()],
        ["epoch 1 step 10", "epoch 1 step 20", "epoch 2 step 30"],
        None,
    ),
    "its only epoch is repeated": (
        [*steps(0, 10, 20, text="Epoch: [0] [{}/25]"), Save()],
        ["Epoch: [0] [0/25]"],
        False,
    ),
    "only the best score was restored": (
        [*steps(0, 1, text="best at epoch {}"), *steps(1, 2, 3, 4), Save()],
        [*steps(1, 2, 3), "best at epoch 2"],
        None,
    ),
    "names with steps": (saves(5, 10, 15, name="ckpt-{}"), saves(20, name="ckpt-{}"), True),
    "names start again": (saves(5, 10, 15, name="ckpt-{}"), saves(5, name="ckpt-{}"), False),
    "a faster run deletes its first saves unseen": (
        saves(4, 8, name="epoch_{}.ckpt"),
        saves(7, name="epoch_{}.ckpt"),
        None,
    ),
    "it starts again, and keeps only its highest number": (
        saves(25, 50, 75, name="ckpt-{}"),
        ["", "", "", *saves(100, 125, name="ckpt-{}")],
        None,
    ),
    "names count the files": (saves(1, 2, 3, name="v{}.pt"), saves(4, name="v{}.pt"), None),
    "names have the time": (
        saves(1798530000, 1798530002, 1798530004, name="{}.pt"),
        saves(1798530020, name="{}.pt"),
        None,
    ),
    "the loss stays low": (FALLING, losses(7, 0.65, 0.5), True),
    "the step goes on, with new weights": (FALLING, losses(7, 2.4, 2.0), None),
    "the step goes on, with the same losses": (
        [*losses(1, 2.31, 2.29, 2.32, 2.28), Save()],
        losses(5, 2.31, 2.29, 2.32),
        None,
    ),
    "the weights are loaded, and every step is repeated": (FALLING, losses(1, 0.6, 0.5), False),
}


@pytest.mark.parametrize(("first", "second", "resumed"), CASES.values(), ids=CASES)
def test_what_the_output_shows(first, second, resumed):
    verdict = judge(rehearsal(first, second))
    assert verdict.resumed is resumed
    assert bool(verdict.cure) != bool(resumed)


def test_the_evidence_quotes_both_runs():
    assert [" ".join(line.split()) for line in judge(rehearsal(FIRST, steps(7))).evidence] == [
        "It read last.pt.",
        "This goes on:",
        "at the start step 1",
        "at the save step 6",
        "on the new node step 7",
    ]


def test_the_evidence_shows_a_counter_at_the_end_of_a_long_line():
    first, second = (steps(*numbers, text="loss " * 30 + "step {}") for numbers in ([1, 2], [3]))
    assert judge(rehearsal([*first, Save()], second)).evidence[-1].endswith("loss step 3")


def test_a_count_that_goes_on_without_the_checkpoint_does_not_pass():
    assert judge(rehearsal(FIRST, steps(7, 8), read=False)).resumed is None


def test_output_that_came_all_at_once_may_have_lost_its_head():
    first = run([*steps(21, 22, 23), Save()], pace=0.001)
    assert judge(rehearsal(first, steps(36, 37, 38))).resumed is None


def test_output_that_was_dropped_is_not_relied_on():
    second = run(steps(7, 8))
    note = replace(second.lines[0], rank=None, text="etrain: 9 MB came too fast to be kept")
    assert judge(rehearsal(FIRST, replace(second, lines=[note, *second.lines]))).resumed is None


def test_the_step_of_a_regex_is_a_counter():
    def printing(*items):
        return run(items, regex=r"t=(?P<step>\d+) (?P<value>\S+)")

    first = printing("t=1 .5", "t=2 .4", "t=3 .3", Save())
    assert judge(rehearsal(first, printing("t=4 .2"))).resumed is True
    assert judge(rehearsal(first, printing("t=1 .2"))).resumed is False


@pytest.mark.parametrize(
    ("reported", "resumed"),
    [(Steps(50, 53), True), (Steps(0, 60), False), (Steps(10, 12), None), (Steps(50, 50), None)],
)
def test_reported_steps_need_no_output(reported, resumed):
    first = run([Save(step=50)], steps=Steps(0, 50))
    assert judge(rehearsal(first, run([], steps=reported))).resumed is resumed


UNREAD = ("THE SCRIPT STARTED AGAIN. It trains without having opened out/last.pt",)
NO_MATCH = ('`checkpoint.pattern` "last.pt" matches nothing. "**/last.pt" would match.',)
NO_FLAG = SPEC.model_copy(update={"checkpoint": Checkpoint(dir="out")})
ANY_PTH = SPEC.model_copy(
    update={"checkpoint": SPEC.checkpoint.model_copy(update={"pattern": "**/*.pth"})}
)
ENDED = {"result": SUCCEEDED}


def elsewhere(name, times=3, **generation):
    return rehearsal(run(steps(1, 2), {"elsewhere": name, "saves_elsewhere": times}, **generation))


FAILURES = {
    "an ignored flag": (
        rehearsal(FIRST, steps(1), False),
        False,
        "ignores `--resume {checkpoint}`",
    ),
    "no flag": (rehearsal(FIRST, steps(1), False, spec=NO_FLAG), False, "resume_args: --resume"),
    "read in vain": (rehearsal(FIRST, steps(1)), False, "Start the loop at the step"),
    "silent and unread": (rehearsal([Save()], run([], warnings=UNREAD), False), False, "ignores"),
    "a wrong pattern": (
        rehearsal(run([Save()], warnings=NO_MATCH), [], False),
        False,
        'pattern: "**/last.pt"',
    ),
    "a crash on the checkpoint": (rehearsal(FIRST, run([], result=CRASHED)), False, "that error"),
    "the pattern may match another file": (
        rehearsal(FIRST, run([], result=CRASHED), spec=ANY_PTH),
        False,
        "narrow `checkpoint.pattern`",
    ),
    "objects in the checkpoint": (
        rehearsal(FIRST, run([], result=CRASHED, tail=("Error: Weights only load failed. This",))),
        False,
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD",
    ),
    "a later crash": (rehearsal(FIRST, run(steps(7), result=CRASHED)), None, "that error"),
    "a crash at the start": (rehearsal(run([], result=CRASHED)), None, "check again"),
    "a missing file": (
        rehearsal(run([], result=CRASHED, tail=("No such file or directory: 'train.bin'",))),
        None,
        "under `data`",
    ),
    "another folder": (elsewhere("runs/checkpoint-20/model.pt"), False, "dir: runs\n"),
    "beside the script": (
        elsewhere("model.pt", 1, **ENDED),
        False,
        "dir: .\n    pattern: model.pt",
    ),
    "a folder that it avoids": (elsewhere("out2/last.pt"), False, "create: false"),
    "a download is no checkpoint": (elsewhere("pretrained.pt", 1), None, "--timeout 30m"),
    "never": (rehearsal(run(steps(1, 2), **ENDED)), False, "Set `checkpoint.dir`"),
    "only at its end": (rehearsal(run(FIRST[:-1], **ENDED)), False, "Save every few minutes"),
    "a long job, not before the time limit": (rehearsal(LONG[:-1]), False, "Save every"),
    "a silent one": (rehearsal(run(["started"], pace=360)), None, "Save every"),
    "only at its start": (rehearsal([Save(), *LONG[:-1]], steps(1, 2)), None, "Save every"),
    "silently, at its end": (rehearsal(run([Save()], pace=60, **ENDED)), False, "Save every"),
    "too short to tell": (
        rehearsal(run(FIRST[:-1], pace=0.05, **ENDED)),
        None,
        "120 times as many steps",
    ),
    "saves too close to be committed": (
        rehearsal(run(FIRST[:-1], {"first_write_at": 101.5}, **ENDED)),
        None,
        "2 s or more",
    ),
    "a folder that is never still": (
        rehearsal(run(steps(1, 2), {"first_write_at": 101.5})),
        None,
        "ignore:",
    ),
    "no counter": (rehearsal(["training", Save()], ["training"]), None, 'print(f"step {step}")'),
    "no time for a second node": (
        replace(rehearsal(FIRST, []), second=None),
        None,
        "--timeout 30m",
    ),
}


@pytest.mark.parametrize(("facts", "resumed", "cure"), FAILURES.values(), ids=FAILURES)
def test_each_failure_has_its_cure(facts, resumed, cure):
    verdict = judge(facts)
    assert verdict.resumed is resumed
    assert cure in "\n".join(verdict.cure) + "\n"


@pytest.mark.parametrize("name", ["a long job, not before the time limit", "a silent one"])
def test_a_job_that_has_not_saved_by_the_time_limit_is_told_why(name):
    assert "saves only at its end" in judge(FAILURES[name][0]).reason


@pytest.mark.parametrize("facts", [facts for facts, *_ in FAILURES.values()], ids=FAILURES)
def test_the_lines_for_exp_yaml_load_as_they_are(facts, tmp_path):
    lines = [line[2:] for line in judge(facts).cure if re.match(r"  +\w+:( |$)", line)]
    (tmp_path / "train.py").touch()
    spec = loading.from_text("\n".join(["run: train.py", *lines]), tmp_path / "exp.yaml")
    assert spec.run == ("train.py",)
