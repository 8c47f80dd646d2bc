import logging
import uuid
from dataclasses import replace

import pytest

from elastictrain.common.serialization import FormatError
from elastictrain.ledger import Ledger
from elastictrain.policy import budget
from elastictrain.records import State
from elastictrain.storage import layout
from elastictrain.storage.bucket import Bucket
from elastictrain.supervisor import ingest, ledger_sync, loop, node_launcher
from provisioners.types import LaunchRequest, Market
from tests.simulation import faults
from tests.simulation.clock import START, Broken
from tests.simulation.laptop import EXPERIMENT
from tests.simulation.ledger import WatchedLedger
from tests.simulation.plan import Plan
from tests.simulation.world import World

SEEDS = 300
BATCH = 50
HOUR = 3600.0


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def run_seeds(seeds):
    for seed in seeds:
        try:
            World.seeded(seed).run()
        except Broken as error:
            pytest.fail(f"{error}. To see how: python -m tests.simulation --seed {seed}")


def history(world):
    return world.laptop.ledger.history(EXPERIMENT)


def events(world):
    return [event.text for event in world.laptop.ledger.events(EXPERIMENT)]


def sleep(world, seconds):
    world.laptop.sleep(seconds)
    world.extend_faults(world.clock.now + seconds)


@pytest.mark.thorough(first=list(range(BATCH, SEEDS, BATCH)))
@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_the_promises_hold_under_seeded_faults(first):
    run_seeds(range(first, first + BATCH))


def test_a_seed_replays_exactly(capsys):
    World.seeded(3, verbose=True).run()
    first = capsys.readouterr().out
    World.seeded(3, verbose=True).run()
    assert "succeeded" in first and capsys.readouterr().out == first


def test_it_fails_without_the_fencing(monkeypatch):
    monkeypatch.setattr(Bucket, "create", lambda self, key, record: not self.write(key, record))
    world = World(Plan(save_seconds=100))
    world.inject(200, faults.stale_generation)
    with pytest.raises(Broken, match="replaced a manifest"):
        world.run()


def test_it_fails_without_the_launch_token(monkeypatch):
    monkeypatch.setattr(
        node_launcher, "LaunchRequest", lambda _, *rest: LaunchRequest(str(uuid.uuid4()), *rest)
    )
    world = World(Plan(sizes=(4,)))
    world.inject(0, lambda world: world.outage("lost replies", 100))
    world.inject(0, faults.stale_listings)
    with pytest.raises(Broken, match="rented twice"):
        world.run()


def test_it_fails_without_the_write_before_the_launch(monkeypatch):
    change = WatchedLedger.change

    def skipping(ledger, record, **changes):
        if changes.keys() == {"image", "sent_at"}:
            return replace(record, **changes)
        return change(ledger, record, **changes)

    monkeypatch.setattr(WatchedLedger, "change", skipping)
    with pytest.raises(pytest.fail.Exception, match="before the ledger said so"):
        run_seeds(range(SEEDS))


def test_a_deadline_is_kept_by_going_to_on_demand_and_back():
    limits = {"deadline": 7.5 * HOUR}
    plan = Plan(sizes=(2,), step_seconds=72, save_seconds=300, limits=limits, promised=True)
    world = World(plan)
    world.inject(HOUR / 2, faults.shortage, list(faults.ZONES), 0, 2 * HOUR)
    world.run()
    nodes = {node.id: node for node in history(world).nodes}
    generations = history(world).generations
    markets = [nodes[generation.nodes[0]].offer.market for generation in generations]
    assert markets == [Market.SPOT, Market.ON_DEMAND, Market.SPOT]
    # It waited for spot before it bought on-demand.
    assert generations[1].began_at - generations[0].ended_at > 600
    assert generations[-1].ended_at <= START + 7.5 * HOUR


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_a_budget_holds_with_the_supervisor_gone_and_the_price_rising(cloud):
    world = World(Plan(cloud, sizes=(2,), step_seconds=100, limits={"budget": 10.0}))
    world.inject(200, sleep, 24 * HOUR)
    world.inject(300, lambda world: world.cloud.set_price("east-a", 1.25))
    while not world.seen["it was resumed from paused"]:
        world.tick()
    spent = sum(instance.cost(world.clock.now) for instance in world.cloud.instances)
    assert 9 < spent <= 10
    assert history(world).cost(world.clock.now) == pytest.approx(spent, rel=0.01)


def test_nodes_share_the_budget_evenly_after_scaling_up():
    world = World(Plan(step_seconds=30, limits={"budget": 10.0}))
    world.inject(600, lambda world: world.user.resize((2,)))
    world.inject(1200, sleep, 8 * HOUR)
    assert world.run().user.resumes == 0
    _, second, third = history(world).nodes
    assert second.expires_at == third.expires_at > START + 3 * HOUR


def test_a_node_that_reserves_the_budget_is_replaced_if_alone_it_would_miss_the_deadline():
    limits = {"deadline": 2 * HOUR, "budget": 25.0}
    world = World(Plan(step_seconds=24, limits=limits, promised=True))
    world.inject(200, lambda world: world.user.resize((1, 2, 4)))
    assert len(history(world.run()).generations[-1].nodes) == 4


def test_spot_nodes_that_reserve_the_budget_make_way_for_on_demand_before_the_deadline():
    limits = {"deadline": 4200, "budget": 25.0}
    world = World(Plan(sizes=(3, 4), step_seconds=24, limits=limits, promised=True))
    world.inject(1000, lambda world: world.billing[0].preempt(30))
    nodes = history(world.run()).nodes
    assert [node.offer.market for node in nodes] == [Market.SPOT] * 4 + [Market.ON_DEMAND] * 4


def test_a_node_that_froze_before_its_shortened_expiry_counts_until_its_watchdog():
    world = World(Plan("gcp", omits_ended=True, step_seconds=20, limits={"budget": 5.0}))
    world.inject(200, lambda world: world.outage("slow stops", 100))
    world.inject(200, lambda world: world.user.set_limits(budget=0.05))
    world.inject(210, sleep, HOUR)
    world.inject(220, faults.freeze)
    while not world.seen["it was resumed from paused"]:
        world.tick()
    assert budget.max_cost(history(world).nodes[0], world.clock.now) >= world.cloud.meter() > 0.25


def test_a_damaged_manifest_does_not_free_a_generations_number():
    world = World(Plan()).run()
    bucket, manifests = world.node_bucket, len(world.contents.manifests[0])
    read = bucket.read

    def damaged(key, kind):
        if key == layout.manifest(0, manifests):
            raise FormatError("not JSON")
        return read(key, kind)

    bucket.read = damaged
    ledger = world.laptop.ledger
    ledger.change(history(world).trials[0], generations=0)
    ledger_sync.take_over(ledger, ingest.ResultReader(bucket).read_all(history(world)))
    assert history(world).trials[0].generations == 1


def test_a_pass_that_dies_after_its_decisions_has_written_none_of_them(monkeypatch):
    world = World(Plan(sizes=(2,)))

    def die_once_nodes_are_requested(inputs):
        if inputs.history.nodes:
            raise KeyboardInterrupt
        return State.QUEUED

    monkeypatch.setattr(loop, "state_of", die_once_nodes_are_requested)
    with pytest.raises(KeyboardInterrupt):
        world.run()
    assert (history(world).nodes, history(world).experiment.nodes_requested) == ((), 0)
    assert events(world) == []


def test_hours_asleep_after_a_preemption_use_up_no_budget():
    world = World(Plan(limits={"budget": 3.0}))
    world.inject(200, sleep, 8 * HOUR)
    world.inject(400, lambda world: world.cloud.instances[0].preempt(120))
    assert world.run().user.resumes == 0
    assert history(world).cost(world.clock.now) < 0.5


def test_a_laptop_closed_during_the_boot_fails_nothing():
    world = World(Plan(sizes=(1, 2, 3, 4), limits={"budget": 20.0}))
    world.inject(10, sleep, 8 * HOUR)
    assert world.run().user.resumes == 0
    assert len(world.cloud.instances) == 8


def test_a_pause_still_saves_after_the_supervisor_was_away():
    world = World(Plan(step_seconds=20, save_seconds=2 * HOUR))
    world.inject(500, lambda world: faults.partition(world, world.cloud.instances[0], 10))
    world.inject(501, lambda world: world.user.pause())
    world.inject(505, lambda world: world.laptop.stop())
    world.inject(HOUR, lambda world: world.laptop.start())
    while not world.seen["it was resumed from paused"]:
        world.tick()
    assert world.contents.last_commit(0).commit.step > 150


def test_a_shortage_is_reported_once_and_probed_with_single_requests():
    world = World(Plan(sizes=(1, 2, 3)))
    world.inject(0, faults.shortage, list(faults.ZONES), 0, HOUR)
    world.run()
    assert sum("No spot" in event for event in events(world)) == 1
    assert len(events(world)) < 30
    # Three zones, each asked every three minutes once the pauses have grown.
    assert world.cloud.calls["launch"] < 3 * (20 + 10)
    assert len(history(world).generations[-1].nodes) == 3


@pytest.mark.parametrize("size", [1, 40])
def test_a_pass_lists_a_region_once_whatever_the_fleet(size):
    world = World(Plan(sizes=(size,), step_seconds=size))
    world.inject(200, faults.two_preemptions)
    listings = []
    while world.user.outcome is None:
        before = world.cloud.calls["machines"]
        world.tick()
        listings.append(world.cloud.calls["machines"] - before)
    assert max(listings) == 1
    assert world.cloud.calls["prices"] <= 7


@pytest.mark.parametrize("seed", range(3))
def test_the_cached_ledger_answers_as_sqlite_does(seed):
    world = World.seeded(seed)
    while world.user.outcome is None:
        world.tick()
        ledger = world.laptop.ledger
        for kind, table in ledger._tables.items():
            for clauses, values in table.answers:
                found = Ledger._select(ledger, kind, clauses, *values)
                assert table.select(clauses, values) == found
