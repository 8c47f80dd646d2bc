"""No run succeeds, or starts again from 0, after losing work without saying so."""

import pytest

from elastictrain.api import bucket_check
from elastictrain.policy import generation_results
from elastictrain.records import GenerationResult
from elastictrain.storage import copy
from elastictrain.supervisor.results import ResultCollector
from tests.simulation import faults
from tests.simulation.clock import Broken
from tests.simulation.laptop import EXPERIMENT
from tests.simulation.plan import Plan
from tests.simulation.world import World

FROM_ZERO = "No checkpoint had been saved. The script starts from the beginning."


def run(time, fault, **plan):
    """The first checkpoint comes after 370 s."""
    world = World(Plan(**plan))
    world.inject(time, fault)
    return world.run()


def events(world):
    return [event.text for event in world.laptop.ledger.events(EXPERIMENT)]


def lose_a_node(world):
    world.billing[0].preempt(0)


@pytest.mark.parametrize("fault", [lose_a_node, faults.script_crash])
def test_a_start_from_0_after_a_loss_or_a_crash_is_reported(fault):
    assert FROM_ZERO in events(run(300, fault))


def test_a_start_from_0_is_reported_if_the_lost_node_was_never_seen_to_train():
    world = run(65, lambda world: world.cloud.cut_off(world.billing[0], 900), cloud="ssh")
    assert not world.laptop.ledger.history(EXPERIMENT).generations[0].started_at
    assert world.groups[0, 1].had_work and FROM_ZERO in events(world)


def test_a_start_from_0_is_reported_if_only_its_checkpoints_show_it():
    world = World(Plan(save_seconds=100))
    world.inject(120, lose_a_node)
    while (0, 2) not in world.groups:
        world.tick()
    machine = world.billing[-1]  # it looks lost from now on, and trains
    machine.agent.mute(True)
    machine.ignores_terminate_until = world.clock.now + 300
    faults.partition(world, machine, 300)
    generations = world.run().laptop.ledger.history(EXPERIMENT).generations
    assert not generations[1].started_at and generations[2].restored
    assert "Generation 2 started from the beginning, with no checkpoint saved." in events(world)


def test_a_start_from_0_is_reported_if_its_node_was_cut_off_until_after_a_checkpoint():
    world = World(Plan("ssh", save_seconds=30))
    world.inject(80, lose_a_node)
    while (0, 2) not in world.groups:
        world.tick()
    world.cloud.cut_off(world.billing[-1], 900)
    generations = world.run().laptop.ledger.history(EXPERIMENT).generations
    assert not generations[1].started_at and generations[2].restored
    assert "Generation 2 started from the beginning, with no checkpoint saved." in events(world)


def test_a_return_to_a_checkpoint_of_step_0_is_reported_if_it_loses_work():
    world = World(Plan(step_seconds=60, save_seconds=3000))
    world.inject(100, faults.pause)
    world.inject(2000, lose_a_node)
    generations = world.run().laptop.ledger.history(EXPERIMENT).generations
    assert [(bool(g.restored), g.steps.first) for g in generations[1:]] == [(True, 0)] * 2
    said = "No step had been saved. The script starts from the beginning."
    assert events(world).count(said) == 1


def test_a_script_that_crashes_as_it_starts_has_lost_no_work():
    world = run(80, faults.script_crash)
    assert "Generation 1 crashed: A bug" in events(world) and FROM_ZERO not in events(world)


@pytest.mark.parametrize("then", [[], ["adopt"]])
def test_a_resume_without_the_checkpoints_needs_the_users_consent(then):
    world = run(500, faults.pause, at_stops=["lose checkpoints", *then])
    assert world.seen["a resume was refused"] and "Starting without a checkpoint" in events(world)


def test_consent_is_also_needed_for_a_checkpoint_that_the_supervisor_could_not_read():
    world = World(Plan(at_stops=["lose checkpoints"]))
    world.laptop.bucket_fails = lambda: any(one.up for one in world.instances[:1])
    world.inject(200, faults.pause)
    assert world.run().seen["a resume was refused"]


def test_it_fails_if_a_start_from_0_is_not_reported(monkeypatch):
    monkeypatch.setattr(ResultCollector, "_announce_start", lambda *_: None)
    with pytest.raises(Broken, match="started again from 0 without saying so"):
        run(300, lose_a_node)


def test_it_fails_if_a_resume_does_not_look_for_the_checkpoints(monkeypatch):
    monkeypatch.setattr(bucket_check, "check", lambda *_: ([], None))
    with pytest.raises(Broken, match="resumed without its checkpoints"):
        run(500, faults.pause, at_stops=["lose checkpoints"])


def test_it_fails_if_a_lost_generation_counts_as_a_success(monkeypatch):
    monkeypatch.setattr(
        generation_results, "_result", lambda *_: (GenerationResult.SUCCEEDED, None)
    )
    with pytest.raises(Broken, match="succeeded without its last checkpoint"):
        run(500, lose_a_node)


def test_it_fails_if_a_move_leaves_the_checkpoints_behind(monkeypatch):
    def code_only(source, target, sizes, *rest, whole=copy.copy):
        whole(source, target, {k: v for k, v in sizes.items() if "trials/" not in k}, *rest)

    monkeypatch.setattr(copy, "copy", code_only)
    monkeypatch.setattr(copy, "check_arrived", lambda *_: None)
    with pytest.raises(Broken, match=r"commit \d+ was lost"):
        run(500, faults.pause, at_stops=["gcp"])
