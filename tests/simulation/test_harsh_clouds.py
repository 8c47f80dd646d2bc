"""Fixed scenarios in which the cloud behaves as it does towards a new account."""

import pytest

from elastictrain.records import GenerationResult, State, TerminationReason
from provisioners.errors import TryAgain
from tests.simulation import faults
from tests.simulation.clock import START
from tests.simulation.laptop import EXPERIMENT
from tests.simulation.plan import Plan
from tests.simulation.world import World

HOUR = 3600.0
EXACT_QUOTA = {"quotas": {"east": 2, "west": 0}, "quota_seconds": 420, "sizes": (2,)}
SEARCH = {"trials": 3, "parallel": 1, "space": {"lr": {"kind": "uniform", "low": 0.1, "high": 1}}}


def history(world):
    return world.laptop.ledger.history(EXPERIMENT)


def lose_a_node(world, notice=0):
    world.cloud.billing[0].preempt(notice)


def until_inactive(world):
    world.tick()
    while not (experiment := history(world).experiment).inactive:
        world.tick()
    return experiment


def test_a_first_launch_at_an_exact_quota_gets_past_a_zone_with_room_for_one():
    world = World(Plan(**EXACT_QUOTA))
    world.cloud.capacity["east-a"] = 1
    assert world.run().user.resumes == 0
    assert [one.offer.zone for one in world.cloud.instances] == ["east-a", "east-b", "east-b"]


@pytest.mark.parametrize("search", [None, SEARCH])
def test_a_resume_with_too_little_quota_in_two_regions_fails_and_does_not_rent_on(search):
    quotas = {"quotas": {"east": 1, "west": 1}, "quota_seconds": 320}
    world = World(Plan(sizes=(2,), search=search, metric=True, **quotas))
    assert until_inactive(world).state == State.FAILED
    world.cloud.quotas["east"] = 1  # the simulated user has raised it
    world.user.resume()  # while the first nodes still hold it
    assert "quota" in until_inactive(world).reason and len(world.instances) <= 8


@pytest.mark.parametrize("notice", [0, 120])
def test_a_node_lost_at_an_exact_quota_is_replaced_beside_its_survivor(notice):
    world = World(Plan(step_seconds=10, **EXACT_QUOTA))
    world.inject(500, lose_a_node, notice)
    assert world.run().user.resumes == 0
    assert len(world.cloud.instances) == 3 and world.seen["a launch was over quota"]


@pytest.mark.parametrize("quota_seconds", [0, 420])
def test_a_survivor_in_a_sold_out_zone_gives_up_its_share_of_an_exact_quota(quota_seconds):
    world = World(Plan(step_seconds=10, **EXACT_QUOTA | {"quota_seconds": quota_seconds}))
    world.inject(500, faults.shortage, ["east-a"], 1, 5 * HOUR)
    assert world.run().user.resumes == 0
    assert [one.offer.zone for one in world.cloud.instances] == ["east-a"] * 2 + ["east-b"] * 2


def test_a_resume_waits_for_the_quota_that_the_pause_has_yet_to_free():
    world = World(Plan(step_seconds=10, **EXACT_QUOTA))
    world.inject(500, lambda world: world.user.pause())
    assert world.run().user.resumes == 1 and world.seen["a launch was over quota"]


def test_too_small_a_quota_fails_a_first_launch_after_one_try():
    world = World(Plan(**EXACT_QUOTA | {"sizes": (3,)}))
    assert until_inactive(world).state == State.FAILED
    assert len(world.cloud.instances) == 2


def test_too_small_a_quota_ends_a_resumed_run_whose_budget_covers_one_group_at_a_time():
    quotas, limits = {"east": 1, "west": 1}, {"budget": 1.2}
    world = World(Plan("gcp", sizes=(2,), quotas=quotas, limits=limits, ending_seconds=50))
    world.inject(20, lambda world: world.user.pause())
    while not world.user.resumes:
        world.tick()
    assert "No quota" in until_inactive(world).reason
    assert len(world.cloud.instances) <= 6


def test_a_boot_does_not_time_out_while_listings_fail():
    world = World(Plan(boot_seconds=200))
    world.inject(5, lambda world: world.outage("wrong account", HOUR))
    for second in range(10, 1000, 5):  # passes as frequent as a real supervisor's
        world.inject(second, lambda world: world.laptop.notify())
    assert world.run().cloud.instances[0].reason == "no agent has been alive"


def test_a_failed_listing_is_no_longer_shown_once_the_run_has_left_its_region():
    world = World(Plan("gcp", insert_seconds=30))
    world.cloud.capacity.update({"east-a": 0, "east-b": 0})
    machines, shown = world.cloud.machines, []

    def fail_in_the_east(region, *tags):
        if region == "east":
            raise TryAgain("No listing.")
        return machines(region, *tags)

    def look(world):
        shown.append(world.laptop.ledger.experiment(EXPERIMENT).problem)

    world.cloud.machines = fail_in_the_east
    world.inject(25, look)
    world.inject(900, look)
    world.run()
    assert shown == ["No listing.", None]


def test_a_quota_that_covers_the_group_is_waited_for_whoever_uses_it():
    world = World(Plan(reports_quota=True, quotas={"east": 1, "west": 0}))
    world.cloud.used_by_others = 1
    world.inject(HOUR, lambda world: setattr(world.cloud, "used_by_others", 0))
    assert world.run().user.resumes == 0


@pytest.mark.parametrize("crash_at", [None, 3])
def test_an_insert_that_is_listed_and_then_refused_moves_to_another_zone(crash_at):
    world = World(Plan("gcp", sizes=(2,), insert_seconds=7))
    world.cloud.capacity["east-a"] = 0
    if crash_at:
        world.inject(crash_at, lambda world: (world.laptop.stop(), world.laptop.start()))
    assert world.run().user.resumes == 0
    rented = [node for node in history(world).nodes if node.cost(world.clock.now)]
    assert [node.offer.zone for node in rented] == ["east-b"] * 2


def test_a_launch_without_an_answer_is_not_repeated_for_another_group_size():
    world = World(Plan("gcp", insert_seconds=7))
    world.inject(3, lambda world: world.laptop.stop())
    world.inject(4, lambda world: (world.user.resize((2,)), world.laptop.start()))
    assert world.run().user.resumes == 0
    assert [one.request.group_size for one in world.cloud.instances] == [1, 2, 2]


def test_a_node_that_is_listed_as_stopping_still_saves_in_its_notice():
    world = World(Plan("gcp", sizes=(2,), step_seconds=10, stopping_in_notice=True))
    world.inject(500, lose_a_node, 120)
    first, second = history(world.run()).generations
    assert first.result == GenerationResult.STOPPED and second.steps.first == first.steps.last


def test_a_node_that_is_listed_as_stopping_keeps_its_notice_while_the_bucket_fails():
    world = World(Plan("gcp", sizes=(2,), step_seconds=10, stopping_in_notice=True))
    world.bucket_fails = lambda: 510 < world.clock.now - START < 560
    world.inject(500, lose_a_node, 120)
    # A new supervisor does not connect to a machine that is stopping.
    world.inject(505, lambda world: world.laptop.stop())
    world.inject(506, lambda world: world.laptop.start())
    world.inject(540, lambda world: world.notify())
    first, second = history(world.run()).generations
    assert first.result == GenerationResult.STOPPED and second.steps.first == first.steps.last


def test_ec2_is_left_to_end_a_warned_node_in_its_first_hour():
    world = World(Plan(step_seconds=10))
    world.inject(500, lose_a_node, 120)
    assert world.run().cloud.instances[0].reason == "Spot instance termination"


@pytest.mark.parametrize("failure", ["unknown errors", "spot denied"])
def test_a_launch_failure_of_ten_minutes_is_waited_out(failure):
    world = World(Plan(step_seconds=10))
    world.inject(500, lambda world: world.outage(failure, 600))
    world.inject(501, lose_a_node)
    assert world.run().user.resumes == 0 and world.cloud.refused_at


def test_a_permanent_launch_failure_pauses_a_run_with_a_checkpoint():
    world = World(Plan(step_seconds=10))
    world.inject(500, lambda world: world.outage("spot denied", 5 * HOUR))
    world.inject(501, lose_a_node)
    paused = until_inactive(world)
    assert paused.state == State.PAUSED and "A policy has refused spot" in paused.reason
    assert world.run().user.resumes == 1


def test_a_zone_that_does_not_answer_is_left_for_another():
    world = World(Plan())
    world.inject(0, faults.unreachable_zone, "east-a", 5 * HOUR)
    [instance] = world.run().cloud.instances
    assert instance.offer.zone == "east-b" and world.clock.now < world.faults_end_at - 4 * HOUR


def test_a_node_with_a_broken_gpu_is_replaced_and_counts_as_no_crash():
    world = World(Plan(step_seconds=10, limits={"max_restarts": 0}))
    world.inject(500, faults.broken_gpu)
    assert world.run().user.resumes == 0 and len(world.cloud.instances) == 2


@pytest.mark.parametrize("laptop", ["open", "closed"])
def test_a_lowered_budget_holds_however_slow_the_stop(laptop):
    world = World(Plan(sizes=(2,), step_seconds=100, limits={"budget": 100.0}))
    world.inject(HOUR, lambda world: world.user.set_limits(budget=3.0))
    world.inject(HOUR, lambda world: world.outage("slow stops", 9 * HOUR))
    if laptop == "closed":
        world.inject(HOUR + 10, lambda world: world.laptop.sleep(8 * HOUR))
    assert "limits.budget" in until_inactive(world).reason
    assert 2.5 < world.cloud.meter() <= 3.0
    assert {node.end_reason for node in history(world).nodes} == {TerminationReason.EXPIRED}


def test_a_node_that_a_lowered_budget_never_reached_is_terminated_by_the_supervisor():
    world = World(Plan(step_seconds=100, limits={"budget": 100.0}))
    world.inject(HOUR, faults.offline)
    world.inject(HOUR + 1, lambda world: world.user.set_limits(budget=0.5))
    assert "limits.budget" in until_inactive(world).reason
    [node] = history(world).nodes
    assert not node.lost and world.cloud.instances[0].reason == "terminated"


@pytest.mark.parametrize("seed", range(8))
def test_a_machine_that_listings_miss_is_found_soon_after_they_show_it(seed):
    world = World(Plan(boot_seconds=10), seed)
    world.cloud.listing_lag = 80
    [node] = history(world.run()).nodes
    assert node.ready_at - node.requested_at < 180


def test_a_request_without_an_answer_is_closed_soon_after_listings_would_show_it():
    world = World(Plan(step_seconds=10, sizes=(1, 2), quotas={"west": 0}))
    world.inject(500, faults.unreachable_zone, "east-a", 5 * HOUR)
    world.inject(501, lose_a_node)
    unanswered = [node for node in history(world.run()).nodes if not node.machine]
    assert unanswered and all(node.ended_at - node.sent_at < 150 for node in unanswered)


def test_a_search_over_quota_gives_up_a_request_before_a_node_that_it_has():
    space = {"lr": {"kind": "uniform", "low": 0.1, "high": 1}}
    search = {"trials": 2, "parallel": 2, "space": space}
    world = World(Plan(metric=True, search=search, **EXACT_QUOTA))
    launch = world.cloud.launch

    def throttled(request):
        ends_at = {"sim-1": 20, "sim-4": 50}.get(request.tags.node, 0)
        if world.clock.now < START + ends_at:
            raise TryAgain("Throttled.")
        return launch(request)

    world.cloud.launch = throttled
    assert world.run().user.resumes == 0
    assert list(world.by_node) == ["sim-2", "sim-3"]


def test_a_quota_error_that_arrives_after_a_sleep_pauses_nothing():
    world = World(Plan(**EXACT_QUOTA))
    world.inject(500, lose_a_node, 120)
    while not world.seen["a launch was over quota"]:
        world.tick()
    world.laptop.sleep(HOUR)
    world.extend_faults(world.clock.now + HOUR)
    assert world.run().user.resumes == 0
