"""Each feature that seeds draw does happen in the simulation, with the promises checked."""

import pytest

from elastictrain.records import State, SupervisedBy
from elastictrain.storage import layout
from tests.simulation import faults, features
from tests.simulation.clock import START
from tests.simulation.laptop import EXPERIMENT
from tests.simulation.plan import Plan
from tests.simulation.world import World

HOUR = 3600.0


def run(plan, *faults, seed=0):
    """Each of `faults` is a time, a function and its arguments."""
    world = World(plan, seed)
    for fault in faults:
        world.inject(*fault)
    assert world.run().user.outcome == State.SUCCEEDED
    return world


def history(world):
    return world.laptop.ledger.history(EXPERIMENT)


def sleep(world, seconds):
    world.laptop.sleep(seconds)
    world.extend_faults(world.clock.now + seconds)


def lose_a_node(world):
    world.billing[-1].preempt(0)


def test_a_controller_recovers_while_the_laptop_sleeps():
    world = run(Plan(controller=True), (100, sleep, 8 * HOUR), (600, lose_a_node))
    assert [g.result for g in history(world).generations] == ["preempted", "succeeded"]
    assert all(one.renter.is_controller for one in world.instances[1:])


def test_the_laptop_takes_over_from_a_lost_controller():
    world = run(Plan(controller=True), (600, features.lose_controller))
    assert [g.result for g in history(world).generations] == ["succeeded"]


def test_an_adopted_run_goes_on_and_the_first_laptop_gives_way():
    world = run(Plan(), (500, lambda world: world.user.adopt()), (700, lose_a_node))
    assert world.hosts[0].ledger.experiment(EXPERIMENT).owner == SupervisedBy.OTHER_INSTALL
    assert [one.renter for one in world.instances] == world.hosts


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_an_adopter_terminates_and_counts_a_controller_that_was_starting(cloud):
    adoption = (15, lambda world: world.user.adopt(old_is_lost=True))
    world = run(Plan(cloud, controller=True), adoption, (16, faults.pause))
    controller = history(world).controllers[0]
    assert world.instances[0].ended_at < START + 120 and controller.machine


def test_a_pause_lets_an_adopted_node_save_in_its_notice():
    def notice(world):
        world.billing[0].preempt(120)

    adoption = (450, lambda world: world.user.adopt())
    world = run(Plan("gcp"), adoption, (500, notice), (520, faults.pause))
    assert history(world).generations[0].result == "stopped"


def test_a_request_that_is_being_retried_is_dropped_when_max_price_falls_below_it():
    def limit(price):
        return lambda world: world.user.set_limits(True, max_price=price)

    throttled = (0.5, lambda world: world.outage("throttling", 30))
    world = run(Plan(), throttled, (1.5, limit(0.01)), (600, limit(None)))
    assert [one.created_at - START > 600 for one in world.instances] == [True]


def test_a_launch_that_was_not_sent_before_a_long_sleep_is_not_sent_after_it():
    def sleep_before_the_launch(world):
        if any(node.sent_at for node in history(world).nodes):
            assert not world.instances
            sleep(world, 8 * HOUR)
        else:
            world.clock.after(0.05, sleep_before_the_launch, world)

    slow = (0, lambda world: world.outage("slow calls", 300))
    world = run(Plan(limits={"budget": 1.0}), slow, (0.5, sleep_before_the_launch))
    assert all(one.created_at < one.request.tags.expires_at for one in world.instances)


def test_an_update_continues_from_the_checkpoint_with_new_code():
    first, second = history(run(Plan(at_stops=["update"]), (500, faults.pause))).generations
    assert (first.version, second.version, second.steps.first) == (1, 2, first.steps.last)


@pytest.mark.parametrize("target", ["gcp", "ssh", "slurm"])
def test_a_move_continues_from_the_checkpoint_and_empties_the_old_bucket(target):
    world = run(Plan(at_stops=[target]), (500, faults.pause))
    first, second = history(world).generations
    assert [node.offer.cloud for node in history(world).nodes] == ["aws", target]
    assert second.steps.first == first.steps.last
    assert not world.storage(world.backend("aws").bucket(None, None)).objects


def test_jobs_queue_their_successors_while_the_laptop_sleeps():
    plan = Plan("slurm", sizes=(2,), step_seconds=4, job_seconds=600, queue_seconds=(5 * HOUR,))
    world = run(plan, (5, sleep, 48 * HOUR))
    assert [g.result for g in history(world).generations] == ["stopped", "stopped", "succeeded"]
    assert world.seen["a job waited for hours"] and world.cloud.calls["launch"] == 1


def test_a_node_on_a_host_that_comes_back_is_fenced_off_and_ended():
    world = run(
        Plan("ssh", step_seconds=4),
        (400, lambda world: world.cloud.cut_off(world.billing[0], 900)),
    )
    assert world.seen["a stale generation was fenced off"]
    assert world.seen["a host came back"] and not world.billing


def test_survivors_go_on_in_place_and_a_new_node_joins_them():
    plan = Plan(sizes=(1, 2, 3), step_seconds=6, survives=True, in_place=True, boot_seconds=40.5)
    world = run(plan, (500, lose_a_node))
    assert world.seen["a node joined in place"]
    assert all(g.steps.in_place for g in history(world).generations[1:])


def test_an_adopter_knows_of_a_node_whose_launch_had_no_answer_yet():
    plan = Plan("gcp", insert_seconds=30, quotas={"east": 0})  # so that it is not the first request
    world = run(plan, (20, lambda world: world.user.adopt(True)))
    assert [node.id for node in history(world).nodes if node.machine] == list(world.by_node)
    assert history(world).cost(world.clock.now) == pytest.approx(world.cloud.meter(), rel=0.05)


def test_an_adopter_waits_for_the_quota_of_a_machine_that_is_in_no_snapshot():
    world = World(Plan(sizes=(2,), quotas={"east": 2, "west": 0}, quota_seconds=300))
    world.laptop.bucket_fails = lambda: world.clock.now > START + 0.5 and not world.was_adopted
    world.inject(10, lambda world: world.laptop.stop())
    world.inject(200, lambda world: world.user.adopt(True))
    assert world.run().user.resumes == 0
    assert {"sim-1", "sim-2"} == world.by_node.keys() - {node.id for node in history(world).nodes}


def test_a_pause_of_adopted_nodes_says_that_it_loses_work():
    world = run(Plan(), (500, lambda world: world.user.adopt()), (600, faults.pause))
    events = [event.text for event in world.laptop.ledger.events(EXPERIMENT)]
    assert any(text.endswith("work since the last checkpoint is lost.") for text in events)


def test_a_deadline_asks_for_no_second_group_on_own_hosts():
    plan = Plan("ssh", sizes=(2, 3), step_seconds=6, limits={"deadline": 1300})
    world = run(plan, (400, lambda world: world.cloud.cut_off(world.billing[-1], HOUR)))
    assert len(world.instances) == 4
    assert len(history(world).generations[-1].nodes) == 3


def test_a_launch_is_repeated_as_the_same_request_while_other_boots_fail():
    World.seeded(2031).run()


def test_a_search_on_three_hosts_forms_a_pair_and_does_not_keep_restarting_the_third():
    space = {"lr": {"kind": "uniform", "low": 0.1, "high": 1}}
    plan = Plan("ssh", sizes=(2,), metric=True, search={"trials": 2, "parallel": 2, "space": space})
    world = run(plan, (0, lambda world: world.cloud._down.add("host-3")))
    assert len(world.instances) <= 5


def test_a_host_that_completes_no_allowed_size_is_not_restarted_every_few_seconds():
    world = run(Plan("ssh", sizes=(1, 2, 4)), (0, lambda world: world.cloud._down.add("host-3")))
    assert len(world.instances) <= 4


def test_a_launch_without_an_answer_is_not_repeated_with_another_smallest_size():
    world = run(
        Plan(sizes=(2,)),
        (0, lambda world: world.outage("lost replies", 60)),
        (0, lambda world: setattr(world.cloud, "listing_lag", 80)),
        (5, lambda world: world.user.resize((1, 2))),
        seed=1,
    )
    assert {one.request.min_group_size for one in world.instances} == {1, 2}


def test_a_restarted_laptop_does_not_go_back_to_an_earlier_snapshot_of_a_lost_controller():
    earlier = {}

    def remember(world):
        earlier.update(world.contents.records)

    def lose_the_controller(world):
        world.contents.records[layout.EXPERIMENT] = earlier[layout.EXPERIMENT]
        world.laptop.stop()
        features.lose_controller(world)
        world.laptop.start()

    world = run(Plan(controller=True), (100, remember), (600, lose_the_controller))
    assert not earlier[layout.EXPERIMENT].history.generations
    assert [g.result for g in history(world).generations] == ["succeeded"]


def test_own_hosts_are_not_cut_short_for_a_budget_that_a_cloud_may_have_used_up():
    plan = Plan("gcp", omits_ended=True, limits={"budget": 30.0}, at_stops=["ssh"])

    def lower_budget_and_pause(world):
        world.user.set_limits(budget=1.0)  # between what the lost node did and may have cost
        world.user.pause()

    world = run(
        plan,
        (400, lambda world: world.billing[0].agent.mute(True)),
        (400, sleep, 8 * HOUR),
        (500, lose_a_node),
        (8 * HOUR + 400.05, lower_budget_and_pause),
    )
    assert [one.offer.cloud for one in world.instances] == ["gcp", "ssh"]


def test_an_adopter_knows_of_a_resume_whose_controller_is_still_booting():
    world = World(Plan(controller=True))
    world.inject(500, faults.pause)
    while not (world.user.resumes and world.instances[-1].is_controller):
        world.tick()
    world.user.adopt(True)
    stray = world.instances[-1]
    assert world.run().user.resumes == 1 and stray.reason == "terminated"
