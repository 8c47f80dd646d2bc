"""Decide whether a script went on from its checkpoint, and say what to change if it did not.

It resumed only if a counter goes on, none repeats, and the checkpoint was not left unread.
Reading it is not enough: a script may load its weights, and repeat every step.
"""

import math
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from elastictrain.report import text
from elastictrain.report.check import progress
from elastictrain.report.check.progress import SHOWN_CHARACTERS, Comparison, Trend
from elastictrain.report.check.rehearsal import Rehearsal, Run
from elastictrain.storage.coordination import ObservedSave

USEFUL_SECONDS = 30  # of training, which are enough for a verdict
SHOWN_COUNTERS = 2

SAVE_REGULARLY = (
    "Save every few minutes, with the script's own flag (such as --save_steps), or in its loop:",
    "  if step % 500 == 0:",
    '      torch.save({"step": step, "model": model.state_dict(), ...}, path)',
)
_LOAD = (
    "  state = torch.load(path)",
    '  model.load_state_dict(state["model"]); optimizer.load_state_dict(state["optimizer"])',
    '  for step in range(state["step"] + 1, steps): ...',
)
_LOAD_OBJECTS = (
    "torch refuses the objects in this checkpoint. If you trust all that it loads, in exp.yaml:",
    "  env: {TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD: 1}",
)
_TRAINERS = (
    "With the Hugging Face Trainer, or with Lightning:",
    "  trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)",
    "  trainer.fit(model, ckpt_path=path)",
)
_CHECK_AGAIN = "Correct that, and check again."
_NOT_SHIPPED = "Nodes do not get files that git ignores. List any that it needs under `data`."
_PRINT_STEPS = (
    "In the training loop, print a step that does not restart with each epoch, or the epoch.",
    "Do not send the output through a pipe that buffers it.",
    '  print(f"step {step}")',
    "If it prints its step in other words, mark that number in exp.yaml:",
    r"  metric: {name: loss, goal: min, regex: 't=(?P<step>\d+) loss=(?P<value>\S+)'}",
)


@dataclass(frozen=True)
class Verdict:
    resumed: bool | None  # None: cannot tell
    reason: str
    cure: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()


def judge(rehearsal: Rehearsal) -> Verdict:
    first, second, restored = rehearsal.first, rehearsal.second, rehearsal.restored
    if first and second and restored:
        comparisons = _comparisons(first, second, restored)
        losses = progress.compare_losses(first.lines, second.lines, restored.written_at)
        verdict = _judge_resume(rehearsal, second, {one.trend for one in comparisons}, losses)
        evidence = _evidence(first, second, [*filter(None, [losses]), *comparisons])
        return replace(verdict, evidence=evidence + verdict.evidence)
    if first and first.crashed:
        reason = f"The script failed before it could be tested. {first.generation.reason}."
        lacks_a_file = any("No such file" in line for line in first.generation.tail)
        cure = (_NOT_SHIPPED,) * lacks_a_file + (_CHECK_AGAIN,)
        return Verdict(None, reason, cure, first.generation.tail)
    if rehearsal.problem:
        return Verdict(None, rehearsal.problem, (_CHECK_AGAIN,), rehearsal.tail)
    if not first or restored:
        what = "on the second node" if first else "at all"
        reason = f"The time limit came before the script had started {what}."
        return Verdict(None, reason, _more_time(rehearsal))
    return _judge_final_save(first) if first.seen.saves else _judge_no_save(rehearsal, first)


def _comparisons(first: Run, second: Run, restored: ObservedSave) -> list[Comparison]:
    before, after = first.generation.steps, second.generation.steps
    if not (before and after and restored.step and restored.step > before.first):
        found = progress.compare(first.counters, second.counters, restored.written_at)
        return [one for one in found if not _came_late(one, first, second)]
    # The library and the callbacks report their steps, so the output need not be read.
    trend = Trend.GOES_ON if after.first >= 0.9 * restored.step else Trend.GOES_BACK
    steps = before.first, restored.step, after.first
    start, saved, began = (progress.Sample(n, 0, f"step {n:,}, as reported") for n in steps)
    if after.first <= before.first:
        trend = Trend.REPEATS
    elif after.last == after.first:
        return []  # it has not trained yet
    return [Comparison(trend, start, saved, began)]


def _came_late(one: Comparison, first: Run, second: Run) -> bool:
    """Whether a name that goes on took so long that the script may have started again.

    One that keeps only its highest numbers deletes the lower ones before they are seen.
    """
    if not (one.trend == Trend.GOES_ON and one.after.is_name and one.saved):
        return False
    halfway = (one.start.time + one.saved.time) / 2 - (first.generation.started_at or 0)
    return one.after.time - (second.generation.started_at or 0) > halfway


def _judge_resume(
    rehearsal: Rehearsal, run: Run, trends: set[Trend], losses: Comparison | None
) -> Verdict:
    unread = run.seen.watches_reads and not run.seen.read
    warned, goes_on = run.warning("STARTED AGAIN"), Trend.GOES_ON in trends
    if run.crashed:
        reason = f"The script failed after the restore. {run.generation.reason}."
        cure = _crash_cure(rehearsal, run)
        return Verdict(None if goes_on else False, reason, cure, run.generation.tail)
    same_losses = losses and losses.trend == Trend.REPEATS
    if not goes_on and (Trend.REPEATS in trends or ((warned or same_losses) and not trends)):
        reason = "It read the checkpoint, and still started again."
        return Verdict(
            False, reason if run.seen.read else "It started again.", _resume_cure(rehearsal, run)
        )
    if goes_on and unread:
        reason = "Its count goes on, but it has not read the weights that were restored."
        cure = (
            "Load the weights too. If they come from elsewhere on this machine, a new machine",
            "will not have them: save them in `checkpoint.dir`.",
        )
        return Verdict(None, reason, cure)
    if losses:
        reason = "Its loss is back at its first values, so the weights may not have been loaded."
        return Verdict(None, reason, ("Load the weights and the optimizer too:", *_LOAD))
    if goes_on and (Trend.REPEATS in trends or warned):
        reason = "One of its counts goes on, and another starts again."
        return Verdict(None, reason, ("Restore every count that the loop uses:", *_LOAD))
    if goes_on:
        return Verdict(True, "It went on from the checkpoint.")
    if trends:
        reason = "It went on from an earlier point than the checkpoint that was restored."
        fix = "Make `checkpoint.pattern` match the latest checkpoint, and not the best one."
        return Verdict(None, reason, (fix,))
    return _no_evidence(rehearsal, run)


def _no_evidence(rehearsal: Rehearsal, run: Run) -> Verdict:
    assert rehearsal.first
    if pattern := _pattern_cure(rehearsal):
        return Verdict(False, "The script was not given its checkpoint.", pattern)
    if not any(progress.rising(rehearsal.first.counters)) and not run.generation.steps:
        reason = "No step or epoch keeps rising, in its output or in its checkpoints' names."
        return Verdict(None, reason, _PRINT_STEPS)
    if rehearsal.first.saved_only_at_start:
        seconds = text.duration(rehearsal.first.seconds)
        reason = f"In {seconds} it saved only once, at its start, so there was no work to resume."
        return Verdict(None, reason, (*SAVE_REGULARLY, *_more_time(rehearsal)))
    if run.finished:
        return Verdict(
            None, "It ended before it showed where it went on from.", _run_longer(rehearsal.first)
        )
    reason = "It had not printed enough steps to show where it went on from."
    cure = "Let it print and save more often, so that three of each fit in half of the time limit."
    no_step = 'If the number that rises is not its step, print that too: print(f"step {step}")'
    return Verdict(None, reason, (cure, no_step, *_more_time(rehearsal)))


def _crash_cure(rehearsal: Rehearsal, run: Run) -> tuple[str, ...]:
    if any("Weights only load failed" in line for line in run.generation.tail):
        return _LOAD_OBJECTS
    cure = (
        "Correct that error. Check that the script takes `checkpoint.resume_args` as they are,",
        "and that all the files which it loads are in `checkpoint.dir` or under `data`.",
    )
    checkpoint = rehearsal.spec.checkpoint
    if checkpoint.resume_args and "*" in (checkpoint.pattern or ""):
        return (
            *cure,
            f"`{{checkpoint}}` is the newest match of `{checkpoint.pattern}`.",
            "If that can be another file, such as an evaluation's, narrow `checkpoint.pattern`.",
        )
    return cure


def _resume_cure(rehearsal: Rehearsal, run: Run) -> tuple[str, ...]:
    arguments = " ".join(rehearsal.spec.checkpoint.resume_args)
    if pattern := _pattern_cure(rehearsal):
        return pattern
    if run.seen.read:
        return "Start the loop at the step that the checkpoint holds:", *_LOAD, *_TRAINERS
    if arguments:
        return (
            f"The script ignores `{arguments}`. Correct `checkpoint.resume_args`, or act on it:",
            *_LOAD,
            *_TRAINERS,
        )
    return (
        "Give the script's own resume flag in exp.yaml:",
        "  checkpoint:",
        "    resume_args: --resume {checkpoint}",
        "If it has none, load the checkpoint whenever it exists:",
        *_LOAD,
    )


def _pattern_cure(rehearsal: Rehearsal) -> tuple[str, ...]:
    runs = filter(None, (rehearsal.first, rehearsal.second))
    warning = next(filter(None, (run.warning("matches nothing") for run in runs)), None)
    if not (warning and rehearsal.spec.checkpoint.resume_args):
        return ()
    proposed = warning.split('"')[-2]
    return warning, "  checkpoint:", f'    pattern: "{proposed}"'


def _judge_final_save(run: Run) -> Verdict:
    """The job ran to its end, and no commit has training after it."""
    began, ended = run.seen.first_write_at or 0.0, run.seen.last_write_at or 0.0
    if any(progress.rising(run.counters)):
        seconds = _training_seconds(run)
        saved_once = not progress.rose_after(run.counters, began)
        saved_once &= seconds > progress.LAG_SECONDS and began >= ended - seconds / 2
    else:
        saved_once = ended - began < progress.LAG_SECONDS and run.seconds > 3
    ran = f"It ran for {text.duration(run.seconds)}"
    if saved_once and run.finished and not run.generation.steps:  # or it would save at a notice
        reason = f"{ran}, and saved only at its end. A preemption would lose all of its work."
        shrunk = "If it has been made smaller for this check, let it run for several saves."
        return Verdict(False, reason, (*SAVE_REGULARLY, shrunk))
    reason = f"{ran}, and no checkpoint was uploaded while it still had work to do."
    return Verdict(None, reason, (*_run_longer(run), "It must also save before its end."))


def _judge_no_save(rehearsal: Rehearsal, run: Run) -> Verdict:
    folder = rehearsal.spec.checkpoint.dir
    if (elsewhere := run.saved_elsewhere) or run.finished:
        reason = f"It saved nothing in `checkpoint.dir`, {folder}"
        reason = reason if folder else "exp.yaml has no `checkpoint.dir`"
        if not elsewhere:
            cure = (
                "Set `checkpoint.dir` to the folder, inside the workdir, that the script saves in."
            )
            return Verdict(False, f"{reason}.", (cure, *SAVE_REGULARLY))
        reason += f", but the script wrote {elsewhere}. A new node would not have that."
        return Verdict(False, reason, _folder_cure(rehearsal, PurePosixPath(elsewhere)))
    reason = f"No checkpoint was uploaded in {text.duration(run.seconds)}, nor at the notice."
    if run.seen.first_write_at:
        busy = (
            "It writes to `checkpoint.dir`, but never left a whole checkpoint unchanged for 1 s.",
            "Save less often, or list the files that are no part of a checkpoint in exp.yaml:",
        )
        return Verdict(None, reason, (*busy, "  checkpoint:", "    ignore: [NAME]"))
    where = f"It must save in `checkpoint.dir`, which is {folder or 'not set'}."
    cures = *SAVE_REGULARLY, where, *_more_time(rehearsal)
    cause = "saves only at its end, too seldom for this check, or outside `checkpoint.dir`"
    if _training_seconds(run) < USEFUL_SECONDS:
        return Verdict(None, f"{reason} If it was training, it {cause}.", cures)
    return Verdict(False, f"{reason} It {cause}, so the preemption lost all of its work.", cures)


def _folder_cure(rehearsal: Rehearsal, file: PurePosixPath) -> tuple[str, ...]:
    checkpoint, top = rehearsal.spec.checkpoint, file.parts[0]
    folder = checkpoint.dir
    if folder and checkpoint.create and str(file).removeprefix(folder)[:1].isdigit():
        cure = "The script seems to avoid a folder that exists. In exp.yaml:"
        return cure, "  checkpoint:", "    create: false"
    if len(file.parts) == 1:
        lines = ["    dir: .", f"    pattern: {top}"]
    else:
        lines = [f"    dir: {file.parent.parent if _is_numbered(file.parent) else file.parent}"]
    return (
        "Save in `checkpoint.dir`, or name the script's folder in exp.yaml:",
        "  checkpoint:",
        *lines,
    )


def _is_numbered(folder: PurePosixPath) -> bool:
    return len(folder.parts) > 1 and folder.name[-1].isdigit()


def _run_longer(run: Run) -> tuple[str, ...]:
    factor = max(2, math.ceil(USEFUL_SECONDS / max(0.1, _training_seconds(run) or run.seconds)))
    return (
        f"Give it about {factor} times as many steps or epochs, in `run` or with --set run='…'.",
        "Let 2 s or more pass between two saves: each is uploaded after 1 s without a change.",
    )


def _training_seconds(run: Run) -> float:
    """How long its counters rose. 0 if it has none."""
    return max((one[-1].time - one[0].time for one in progress.rising(run.counters)), default=0)


def _more_time(rehearsal: Rehearsal) -> tuple[str, ...]:
    return (f"To give the check more time: --timeout {max(1, round(rehearsal.time_limit / 20))}m",)


def _evidence(first: Run, second: Run, comparisons: list[Comparison]) -> tuple[str, ...]:
    if read := second.seen.read:
        more = f" and {text.counted(len(read) - 1, 'more file')}" * (len(read) > 1)
        lines = [f"It read {read[0]}{more}."]
    elif second.seen.watches_reads:
        lines = ["It did not read the checkpoint."]
    else:
        lines = ["Whether it read the checkpoint is not known: the disk records no access times."]
    # Ranks print the same numbers. What speaks against a resume comes first.
    distinct = {(one.trend, one.start.value, one.after.value): one for one in comparisons}.values()
    against = [one for one in distinct if one.trend != Trend.GOES_ON]
    in_favour = [one for one in distinct if one.trend == Trend.GOES_ON]
    for one in [*against[:1], *in_favour, *against[1:]][:SHOWN_COUNTERS]:
        lines.append(f"This {one.trend}:")
        samples = {
            "at the start": one.start,
            "at the save": one.saved,
            "on the new node": one.after,
        }
        lines += [f"  {at:<16} {s.text[:SHOWN_CHARACTERS]}" for at, s in samples.items() if s]
    if not comparisons:
        for title, run in (("on the first node", first), ("on the new node", second)):
            printed = [line.text for line in run.lines if line.rank is not None and line.text]
            lines.append(f"Its last lines {title}:" if printed else f"It printed nothing {title}.")
            lines += [f"  {line[:SHOWN_CHARACTERS]}" for line in printed[-3:]]
    return tuple(lines)
