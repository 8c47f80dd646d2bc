"""What a move leaves in the old storage, for a node or an install that knows nothing of it."""

import pytest

from elastictrain.api import fencing
from tests.simulation import faults
from tests.simulation.clock import Broken
from tests.simulation.plan import Plan
from tests.simulation.test_features import HOUR, history, run


def there_and_back(first_pause):
    """The first node's host stops answering, and that node can still reach the storage."""
    return run(
        Plan("ssh", step_seconds=8, at_stops=["aws", "ssh"]),
        (400, lambda world: world.cloud.cut_off(world.billing[0], 5 * HOUR)),
        (first_pause, faults.pause),
        (2000, faults.pause),
    )


@pytest.mark.parametrize("first_pause", [401, 560], ids=["alone", "after its replacement"])
def test_a_node_that_was_given_up_commits_nothing_after_a_move(first_pause):
    world = there_and_back(first_pause)
    assert world.instances[0].given_up and world.seen["a move"] == 2
    assert world.seen["a stale generation was fenced off"]
    assert history(world).generations[-1].steps.first > 0


def test_it_fails_if_a_move_deletes_the_manifests_that_fence_off_such_a_node(monkeypatch):
    monkeypatch.setattr(fencing, "needed_manifests", lambda *_: set())
    with pytest.raises(Broken, match="left a gap"):
        there_and_back(401)


def test_an_adopter_can_move_back_after_deleting_the_copy_that_the_refusal_names(monkeypatch):
    monkeypatch.setattr("elastictrain.api.copies.delete_others", lambda *_: [])
    plan = Plan(step_seconds=8, at_stops=["gcp", "adopt", "aws"])
    world = run(plan, (500, faults.pause), (2000, faults.pause))
    assert world.seen["a copy was in the way of a move"] == 1
    assert [node.offer.cloud for node in history(world).nodes] == ["aws", "gcp", "aws"]
