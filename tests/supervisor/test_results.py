"""Statuses and the bucket's contents reach the supervisor in any order."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from elastictrain.common.protocol import AgentStatus, ExitInfo, GenerationStatus, Outcome, Steps
from elastictrain.policy.inputs import PolicyInputs
from elastictrain.records import Checkpoint, GenerationResult, NodeState
from elastictrain.supervisor.context import Context
from elastictrain.supervisor.loop import parse_spec
from elastictrain.supervisor.results import ResultCollector
from tests.report.factory import METRIC, START, ExperimentFactory

RESTORING = GenerationStatus(0, 2)
STARTED = replace(RESTORING, phase="training", started_at=START + 610)
STEPPED = replace(
    STARTED, restored=1, steps=Steps(5, 9, None, START + 611, START + 615), save_seconds=2.0
)


class Watched:
    """An experiment whose first generation was preempted, and whose second has just begun."""

    def __init__(self, folder):
        self.past = past = ExperimentFactory(folder).experiment(metric=METRIC)
        self.ledger, self.node = past.ledger, past.node(0, 900)
        past.generation([self.node], 90, 590, 0, 5, GenerationResult.PREEMPTED)
        second = past.generation([self.node], 600, 900, 5, 5, verdict=None)
        self.ledger.change(second, started_at=None, steps=None, ended_at=None)
        self.reads = []
        calls = SimpleNamespace(pending=lambda _: False, start=lambda *one: self.reads.append(one))
        self.context = Context(past.id, self.ledger, None, past.bucket, calls, None, "", {})

    def hear(self, status):
        """As a supervisor does that has just started, and has no other status."""
        statuses = {self.node.id: AgentStatus(START, "ready", generations=(status,))}
        collector = ResultCollector(self.context, SimpleNamespace(statuses=statuses))
        collector.record_statuses()
        return collector, statuses

    def commit(self, number, generation):
        self.ledger.add(Checkpoint(self.past.id, 0, number, generation, START, 1, None, None))

    @property
    def events(self):
        return [event.text for event in self.ledger.events(self.past.id)]


@pytest.fixture
def watched(tmp_path):
    return Watched(tmp_path)


@pytest.mark.parametrize(
    "behind",
    [
        RESTORING,
        replace(STARTED, restored=1),
        replace(STEPPED, steps=Steps(5, 5)),
        replace(STEPPED, steps=Steps(5, 7, None, START + 611, START + 613)),
        replace(RESTORING, phase="ended", exit_info=ExitInfo(Outcome.CRASHED, START + 700)),
    ],
    ids=["before the start", "before the loop", "before a step", "steps ago", "of a new agent"],
)
def test_a_status_that_knows_less_than_the_ledger_erases_nothing(watched, behind):
    watched.hear(STEPPED)
    known = watched.past.history
    watched.hear(behind)
    assert watched.past.history == known and known.generations[1].steps == STEPPED.steps
    watched.hear(STEPPED)
    assert watched.events == ["Restored the last checkpoint"]


def test_a_second_training_loop_counts_from_its_own_start(watched):
    watched.hear(STEPPED)
    watched.hear(replace(STEPPED, steps=Steps(0, 1, None, START + 620, START + 620)))
    assert watched.past.history.trials[0].step == 1


@pytest.mark.parametrize(
    ("committed_by", "said"),
    [
        ([], "No checkpoint had been saved"),
        ([2], "No checkpoint had been saved"),
        ([1], "No checkpoint could be restored"),
        ([1, 2], "No checkpoint could be restored"),
    ],
)
def test_only_an_earlier_generations_checkpoint_could_have_been_restored(
    watched, committed_by, said
):
    for number, generation in enumerate(committed_by, 1):
        watched.commit(number, generation)
    watched.hear(STARTED)
    assert watched.events == [f"{said}. The script starts from the beginning."]


@pytest.mark.parametrize(("status", "reads"), [(RESTORING, 0), (STARTED, 1)])
def test_metrics_are_read_only_once_it_is_known_where_the_script_started(watched, status, reads):
    """Or they would be shown beside those of the steps that were lost."""
    collector, statuses = watched.hear(status)
    watched.ledger.change(watched.node, state=NodeState.RUNNING, end_reason=None, ended_at=None)
    history = watched.past.history
    spec = parse_spec(history.experiment.spec)
    collector.poll(PolicyInputs(START + 615, spec, history, statuses=statuses))
    assert len(watched.reads) == reads
