from dataclasses import replace

import pytest

from elastictrain.common.protocol import AgentStatus, ExitInfo, GenerationStatus, Outcome, Steps
from elastictrain.policy import generation_results
from elastictrain.records import GenerationResult, TerminationReason, TrialState
from tests.policy.builders import NOW, generation, gone, inputs, node

CRASHED, PREEMPTED, STOPPED = (
    GenerationResult.CRASHED,
    GenerationResult.PREEMPTED,
    GenerationResult.STOPPED,
)
STEPPED, NO_STEP = Steps(10, 15), Steps(10, 10)


def series(*rows):
    return [generation(number=number, **row) for number, row in enumerate(rows, 1)]


def closing(outcomes, earlier=(), command="run"):
    """How a generation is closed whose nodes ended so. None: the node is lost."""
    names, number = "abc"[: len(outcomes)], len(earlier) + 1
    nodes, reports = [], {}
    for name, outcome in zip(names, outcomes, strict=True):
        nodes.append(node(name) if outcome else gone(name, TerminationReason.PREEMPTED))
        ending = ExitInfo(outcome, NOW) if isinstance(outcome, Outcome) else outcome
        reports[name] = AgentStatus(
            NOW, generations=(GenerationStatus(0, number, exit_info=ending),)
        )
    generations = [*earlier, generation(names, number, command=command)]
    seen = inputs(nodes, generations, statuses=reports, collected=frozenset({(0, number)}))
    [close] = generation_results.review(seen)
    return close


@pytest.mark.parametrize(
    ("outcomes", "command", "result"),
    [
        ([Outcome.SUCCEEDED, Outcome.SUCCEEDED], "run", GenerationResult.SUCCEEDED),
        ([Outcome.SUCCEEDED, Outcome.SUCCEEDED], "stop", GenerationResult.SUCCEEDED),
        ([Outcome.SUCCEEDED, None], "run", PREEMPTED),
        ([Outcome.CRASHED, None], "run", PREEMPTED),
        ([Outcome.CRASHED, Outcome.STOPPED], "run", STOPPED),
        ([Outcome.CRASHED, Outcome.CRASHED], "stop", STOPPED),
        ([Outcome.SUCCEEDED, Outcome.CRASHED], "run", CRASHED),
        ([Outcome.DAMAGED, None], "run", GenerationResult.DAMAGED),
        ([Outcome.ABORTED, Outcome.FAILED], "run", GenerationResult.FAILED),
    ],
)
def test_result(outcomes, command, result):
    assert closing(outcomes, command=command).generation.result == result


def test_the_reason_is_the_first_crash_that_does_not_blame_a_peer():
    echo = ExitInfo(Outcome.CRASHED, NOW - 2, "peer", secondary=True)
    bug = ExitInfo(Outcome.CRASHED, NOW - 1, "bug")
    assert closing([echo, replace(bug, time=NOW, reason="later"), bug]).generation.reason == "bug"


def test_an_agents_restart_is_the_reason_although_a_peer_has_failed_before_it_is_reported():
    restarted = ExitInfo(Outcome.CRASHED, NOW, "The node's agent was restarted")
    peer = ExitInfo(Outcome.CRASHED, NOW - 1, "ncclSystemError")
    assert closing([restarted, peer]).generation.reason == restarted.reason


@pytest.mark.parametrize(("before", "state"), [(2, TrialState.PENDING), (3, TrialState.FAILED)])
def test_the_crash_after_the_last_restart_fails_the_trial(before, state):
    assert closing([Outcome.CRASHED], series(*[{"result": CRASHED}] * before)).trial_state == state


@pytest.mark.parametrize(
    ("rows", "count"),
    [
        ([(CRASHED, None), (CRASHED, None)], 2),
        ([(CRASHED, None), (PREEMPTED, None), (STOPPED, None), (CRASHED, None)], 2),
        ([(CRASHED, None), (CRASHED, None), (CRASHED, 10)], 1),
        ([(CRASHED, None), (PREEMPTED, 10)], 0),
        # Getting as far as before is no progress.
        ([(CRASHED, 10), (CRASHED, 10), (CRASHED, 9)], 3),
        (
            [(GenerationResult.DAMAGED, None), (CRASHED, None)],
            1,
        ),  # the bucket's fault is not the script's
        # Without steps, a script that ignores its checkpoint seems to gain each time.
        ([(CRASHED, depth) for depth in range(1, 13)], 4),
    ],
)
def test_crashes_in_a_row(rows, count):
    generations = series(*({"result": result, "reached": reached} for result, reached in rows))
    assert generation_results.crashes_in_a_row(generations, since=0) == count
    assert generation_results.crashes_in_a_row(generations, since=NOW) == 0


AT_ONCE = {"result": CRASHED, "restored": 7, "steps": NO_STEP}
FALLEN_BACK = {"suspect": 7, "restored": 5}


@pytest.mark.parametrize(
    ("rows", "suspect"),
    [
        ([], None),
        ([AT_ONCE], 7),
        ([AT_ONCE | {"steps": None}], 7),
        ([AT_ONCE | {"steps": STEPPED}], None),
        ([AT_ONCE | {"steps": None, "reached": 3}], None),
        ([AT_ONCE | {"restored": None}], None),
        ([AT_ONCE | {"result": PREEMPTED}], None),
        ([AT_ONCE | {"reason": "The node's agent was restarted"}], None),  # as every version says
        # The one before crashed too, so the fault is the script's.
        ([AT_ONCE, AT_ONCE | FALLEN_BACK], None),
        ([AT_ONCE, AT_ONCE | FALLEN_BACK, AT_ONCE], None),
        # The fall back holds until it has a commit of its own.
        ([AT_ONCE, FALLEN_BACK | {"result": PREEMPTED}], 7),
        ([AT_ONCE, FALLEN_BACK | {"result": CRASHED, "steps": STEPPED}], 7),
        ([AT_ONCE, FALLEN_BACK | {"result": PREEMPTED, "reached": 20}], None),
    ],
)
def test_the_commit_to_skip(rows, suspect):
    assert generation_results.suspect(inputs(generations=series(*rows)), 0) == suspect
