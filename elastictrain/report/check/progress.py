"""Find the steps, epochs and losses in a script's output, and compare two runs by them.

A counter is a number that rises while the script trains. It is known by the words before it, so
"Resuming from step 40" is not taken for the "step 40" of a training loop. If no word marks
one, as in a table, a whole number is used that rises from 0 by the same amount in every line.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

from elastictrain.common.metric_regex import Matcher
from elastictrain.storage.log_segments import LogLine

MAX_CHARACTERS = 400  # of a line, that are searched
SHOWN_CHARACTERS = 90
LAG_SECONDS = 0.5  # by which a line's time may be off
UNIX_TIME = 10**9  # a larger number is a time, as in "last update 1798530000"

_WORDS = r"epoch|ep|step|iteration|iter|itr|it|batch|update|episode|round|timestep"
_TIMM_EPOCH = r"train(?=: \d+ \[)"  # as in "Train: 3 ["
_SEPARATOR = r"[\s'\":=#\[(|_-]*"  # between a word and its number
_COUNTER = re.compile(
    # "Epoch 3/10", "iter 400:", "'epoch': 0.5", "global_step=7"
    rf"(?<![a-z/])(?<!per )(?P<word>(?:{_WORDS})e?s?|{_TIMM_EPOCH})(?:_?(?:num|idx))?"
    rf"{_SEPARATOR}(?P<value>\d+(?:,\d{{3}})*(?:\.\d+)?)(?![\da-z%]|[:.]\d)"
    r"(?:\s*(?:/|of)\s*(?P<end>\d+))?"
    # "20/100", as in a progress bar
    r"|(?P<bar>[|━╸╺─] +)?(?<![\w./:-])(?P<done>\d+)/ *(?P<total>\d+)(?![\w/]|\.\d)",
    re.IGNORECASE,
)
_EPOCH = re.compile(rf"(?i)(?<![a-z])(?:epoch|ep|{_TIMM_EPOCH}){_SEPARATOR}(\d+)")
_NUMBER = re.compile(r"[-+]?\d+(?:[.:/-]\d+|,\d{3}\b|e[-+]?\d+)*[a-zA-Z%]*")
_ENDS_WITH_A_TIME = re.compile(r"(?i)(time|elapsed|sec(ond)?s?|min(ute)?s?)\W*$")
_UNMARKED = "unmarked"  # begins the key of a counter that no word marks
_NAME_COUNTER = re.compile(rf"(?i)(?P<word>(?<![a-z])(?:{_WORDS})s?[-_=]?)?(?P<value>\d+)")
_LOSS = re.compile(r"""loss['"]?[:= ]+['"]?(\d+\.\d+(?:e-?\d+)?)""", re.IGNORECASE)
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LINE_END = re.compile(r"\x08+|(?<=it/s\])|(?<=s/it\])")  # what follows a bar is a line of its own
_LABEL = re.compile(r"[^\W\d_]{2,}")


class Sample(NamedTuple):
    value: float
    time: float
    text: str  # the line or the file name that it is from
    total: float | None = None
    by_time: bool = False  # its value may depend on the clock, as a bar's does
    is_name: bool = False
    epoch: int | None = None  # the last one printed, up to and including its line


Key = tuple[object, ...]
Series = dict[Key, list[Sample]]


class Trend(StrEnum):
    GOES_ON = "goes on"
    REPEATS = "repeats"
    GOES_BACK = "goes back"  # further than the checkpoint, but not to the start


@dataclass(frozen=True)
class Comparison:
    """One counter: where the first run began and saved, and where the second run began."""

    trend: Trend
    start: Sample
    saved: Sample | None
    after: Sample


def counters(lines: Iterable[LogLine], regex: str | None = None) -> Series:
    """The counters in a run's output. `regex` is `metric.regex`, whose `step` group is one."""
    found: Series = defaultdict(list)
    unmarked: Series = defaultdict(list)
    texts = list(_texts(lines))
    epochs: dict[int | None, int] = {}  # by rank
    for line, text in texts:
        if printed := _EPOCH.search(text):
            epochs[line.rank] = int(printed[1])
        epoch = epochs.get(line.rank)
        for index, match in enumerate(_NUMBER.finditer(text)):
            number, before = match[0].replace(",", ""), text[: match.start()]
            if number.isdecimal() and not _ENDS_WITH_A_TIME.search(before[-20:]):
                sample = Sample(int(number), line.time, _up_to(text, match.end()), epoch=epoch)
                unmarked[_UNMARKED, line.rank, index, *_LABEL.findall(text)].append(sample)
        for match in _COUNTER.finditer(text):
            value = float((match["value"] or match["done"]).replace(",", ""))
            is_fraction = "." in (match["value"] or "") and match["word"].lower() != "epoch"
            if is_fraction or value > UNIX_TIME:
                continue  # a time or a rate
            if match["bar"] and not value:
                value = -1  # a bar is drawn empty at first, also after a resume
            label = _LABEL.findall(text[: match.start("value" if match["value"] else "done")])
            total = float(end) if (end := match["end"] or match["total"]) else None
            shown = _up_to(text, match.end())
            sample = Sample(value, line.time, shown, total, bool(match["bar"]), epoch=epoch)
            found[line.rank, match["total"], sample.by_time, *label].append(sample)
    if regex and "step" in re.compile(regex).groupindex:
        with closing(Matcher(regex)) as matcher:
            matches = matcher.search([text for _, text in texts])
        for (line, text), (_, step) in zip(texts, matches, strict=True):
            if step is not None:
                found[line.rank, regex].append(Sample(step, line.time, text))
    return found | {key: samples for key, samples in unmarked.items() if _is_steady(samples)}


def name_counters(names: Iterable[tuple[str, float]]) -> Series:
    """The counters in the names of saved files and their folders, each given with its time.

    A script may delete a save before it is committed, so which names are seen depends on the clock.
    """
    found: Series = defaultdict(list)
    for name, time in names:
        for part in name.split("/"):
            for index, match in enumerate(_NAME_COUNTER.finditer(part)):
                key = "name", bool(match["word"]), re.sub(r"[\d.]*\d", "*", part), index
                if match["word"] or len(re.findall(r"\d+", part)) == 1:
                    sample = Sample(int(match["value"]), time, part, by_time=True, is_name=True)
                    found[key].append(sample)
    # Without a word such as "step", 1, 2, 3 may only count the files or the runs.
    return {key: one for key, one in found.items() if key[1] or min(_rises(one), default=2) > 1}


def compare(first: Series, second: Series, saved_at: float) -> list[Comparison]:
    """Compare the run that saved at `saved_at` with the run that was given that checkpoint."""
    keys = [key for key in first if key in second]
    marked = [key for key in keys if key[0] != _UNMARKED]
    unmarked = [k for k in keys if k[0] == _UNMARKED and _counts(first[k], second[k], saved_at)]
    for chosen in marked, unmarked:
        if found := [one for key in chosen if (one := _compare(first[key], second[key], saved_at))]:
            return found
    return []


def has_left_the_start(series: Series, saved_at: float) -> bool:
    """Whether a counter would show a restart, if the checkpoint of that time were restored."""
    return any(one.trend == Trend.REPEATS for one in compare(series, series, saved_at))


def rising(series: Series) -> Iterator[list[Sample]]:
    """The counters that rose and never began anew, without their empty bars."""
    for samples in series.values():
        if not _begins_anew(samples) and _rises(drawn := _drawn(samples)):
            yield drawn


def rose_after(series: Series, moment: float) -> bool:
    """Whether a counter that had begun by `moment` rose after it."""
    for samples in rising(series):
        before = [sample.value for sample in samples if sample.time <= moment + LAG_SECONDS]
        if before and max(before) < samples[-1].value:
            return True
    return False


def compare_losses(
    first: Sequence[LogLine], second: Sequence[LogLine], saved_at: float
) -> Comparison | None:
    """Whether the loss is back at its first values: exactly, or roughly after a clear fall.

    Only an exact repeat has the trend `REPEATS`. A loss that stays low proves nothing: a script may
    load the weights, and repeat every step.
    """
    later = _losses(second)
    for key, samples in _losses(first).items():
        before, after = [s for s in samples if s.time <= saved_at], later.get(key, [])
        if len(before) < 4 or len(after) < 2:
            continue
        fell = max(s.value for s in before[2:][-3:]) < 0.6 * min(s.value for s in before[:2])
        pairs = zip(before[:2], after[:2], strict=True)
        is_back = fell and all(abs(new.value - old.value) <= 0.2 * old.value for old, new in pairs)
        is_same = [s.value for s in before[:3]] == [s.value for s in after[:3]]
        if is_back or is_same:
            trend = Trend.REPEATS if is_same else Trend.GOES_BACK
            return Comparison(trend, before[0], before[-1], after[0])
    return None


def _compare(first: list[Sample], second: list[Sample], saved_at: float) -> Comparison | None:
    if _begins_anew(first):  # as the batches do in each epoch
        return None
    first, second = _drawn(first), _drawn(second)
    if not (first and second and (_rises(first) or _rises(second))):
        return None
    saved = max((sample for sample in first if sample.time <= saved_at), default=None)
    if saved and saved.value == saved.total:  # it was complete, as the bar of a download is
        return None
    after, limit = _beginning(second, max(first).value), _start_limit(first, second)
    is_past = saved and saved.value > limit
    if after.value <= limit:
        if saved and _is_later_epoch(saved, after) and not _spans_epochs(first, second):
            return None  # it may count the batches of an epoch
        return Comparison(Trend.REPEATS, first[0], saved, after) if is_past else None
    # A count that goes on joins the first run's. A clock or a random number does not.
    rise = max(_rises(first) or _rises(second))
    counts_from_zero = limit < 2 * rise
    if after.value > max(first).value + 2 * rise or not (is_past or counts_from_zero):
        return None
    # A script may go back a little, as to the start of its epoch.
    reached = sorted({s.value for s in first if s.time <= saved_at - LAG_SECONDS})
    expected = min(reached[-2], 0.9 * reached[-1]) if len(reached) > 1 else 0
    trend = Trend.GOES_ON if after.value >= expected else Trend.GOES_BACK
    return Comparison(trend, first[0], saved, after)


def _is_later_epoch(before: Sample, after: Sample) -> bool:
    return before.epoch is not None and after.epoch is not None and after.epoch > before.epoch


def _spans_epochs(*runs: list[Sample]) -> bool:
    """Whether a counter was seen to rise from one epoch into the next."""
    pairs = (pair for samples in runs for pair in pairwise(samples))
    return any(_is_later_epoch(old, new) and new.value > old.value for old, new in pairs)


def _is_steady(samples: list[Sample]) -> bool:
    rises = {after.value - before.value for before, after in pairwise(samples)}
    return len(samples) > 2 and len(rises) == 1 and min(rises) > 0


def _counts(first: list[Sample], second: list[Sample], saved_at: float) -> bool:
    """Whether a steady number counts the training, and not the time or the files being loaded."""
    rise, pause = first[1].value - first[0].value, first[-1].time - first[-2].time
    lasts = first[-1].time + 2 * pause + LAG_SECONDS >= saved_at
    return lasts and first[0].value <= rise + 1 and second[0].value <= first[-1].value + 2 * rise


def _beginning(samples: list[Sample], furthest: float) -> Sample:
    """The lowest value until the run got further than the first one, or to its epoch's end."""
    ends = (i for i, s in enumerate(samples, 1) if s.value > furthest or s.value == s.total)
    return min(samples[: next(ends, None)])


def _start_limit(first: list[Sample], second: list[Sample]) -> float:
    """The highest value with which a run from scratch might begin."""
    start, rises = first[0].value, _rises(first) or _rises(second)
    is_regular = math.isclose(min(rises), max(rises)) and not first[0].by_time
    # Output that came all at once may have lost its head, and one rise is no pattern.
    is_whole = len(rises) > 1 and first[-1].time - first[0].time > LAG_SECONDS
    if is_regular and (is_whole or start in (0, 1, rises[0], rises[0] - 1)):
        return start + rises[0] / 2
    # It is printed every so many seconds, or is a time of day. A faster run shows higher values.
    return 2 * max(start, *rises)


def _begins_anew(samples: list[Sample]) -> bool:
    """Several ranks may print in turn, so a small step back does not count."""
    highest = start = samples[0].value
    for sample in samples:
        if sample.value < highest and (sample.value <= start or sample.value < highest / 2):
            return True
        highest = max(highest, sample.value)
    return False


def _drawn(samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.value >= 0]


def _rises(samples: list[Sample]) -> list[float]:
    return [after - before for before, after in pairwise(sorted({s.value for s in samples}))]


def _losses(lines: Iterable[LogLine]) -> Series:
    found: Series = defaultdict(list)
    for line, text in _texts(lines):
        if match := _LOSS.search(text):
            samples = found[line.rank, *_LABEL.findall(text[: match.start()])]
            if not samples or samples[-1].value != float(match[1]):  # a bar repeats its last one
                samples.append(Sample(float(match[1]), line.time, text))
    return found


def _up_to(text: str, end: int) -> str:
    """As much of a line as is shown, with the counter that ends at `end`."""
    return text if end <= SHOWN_CHARACTERS else f"…{text[end - SHOWN_CHARACTERS + 1 : end]}"


def _texts(lines: Iterable[LogLine]) -> Iterator[tuple[LogLine, str]]:
    for line in lines:
        if line.rank is not None:
            for text in _LINE_END.split(_ESCAPE.sub("", line.text)):
                yield line, text[:MAX_CHARACTERS].strip()
