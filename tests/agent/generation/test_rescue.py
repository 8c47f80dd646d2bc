"""The agents' part in saving after a loss. The scripts act as the library does, without torch."""

import socket
from dataclasses import replace

import pytest

from elastictrain.agent.checkpoint import survivor
from elastictrain.agent.generation import peers, rescue
from elastictrain.agent.generation.peers import PeerWatch
from elastictrain.common.protocol import Outcome, SavePolicy, Waiting
from elastictrain.storage import checkpoints
from elastictrain.storage.checkpoints import ManifestLog, StoredFile, Superseded
from elastictrain.storage.coordination import Coordination, PeerAddress
from tests.agent.cluster import TIMEOUT, outcomes
from tests.agent.save_group import assignment
from tests.cloud.waiting import until

SURVIVES = """
send(protocol.Hello(True))
send(protocol.Recoverable(protocol.Recovery.SAVE))
while not read_control().lost: time.sleep(0.02)
step = {step}
send(protocol.Waiting(step, best_step={best}, generation=1))
(folder := control / "survivor/partial").mkdir(parents=True)
(folder / "state").write_text(f"rank {{rank}}")
folder.rename(folder.with_name(protocol.step_folder(step)))
time.sleep(600)
"""


def start(cluster, script, ranks, **settings):
    """Returns once the nodes with these ranks, of three, would save."""
    nodes = [cluster.start(script, rank, 3, recover=True, **settings) for rank in ranks]
    until(lambda: all(node.status().can_survive for node in nodes), TIMEOUT)
    return nodes


def lose(rank, *nodes):
    for node in nodes:
        node.assignment = replace(node.assignment, command="stop", lost=(rank,))


def test_without_node_0_the_survivor_that_is_furthest_commits(cluster):
    script = SURVIVES.format(step="6 + rank", best=None)
    _, *survivors = start(cluster, script, range(3))
    lose(0, *survivors)
    assert outcomes(*survivors) == [Outcome.ABORTED] * 2
    assert cluster.checkpoint == {"step-00000008/state": "rank 2"}
    assert "Node 0 was lost by step 8" in survivors[1].status().warnings[0]


FIRST_STEP = """
send(protocol.Hello(True))
while not (control / "first-step-ends").exists(): time.sleep(0.02)
"""


def start_first_step(cluster):
    """Returns the node and its control folder, once the agent has read the script's hello."""
    node = cluster.start(FIRST_STEP + SURVIVES.format(step=1, best=None), 0, 2, recover=True)
    until(lambda: node._training and node._context.script.hello, TIMEOUT)
    return node, node._context.script.folder


def test_ranks_are_not_killed_on_a_status_from_just_before_their_first_step_ended(cluster):
    node, control = start_first_step(cluster)
    assert node.status().can_survive  # the supervisor may still hold this when a node is lost
    (control / "first-step-ends").touch()
    until(lambda: node._context.script.can_survive, TIMEOUT)
    lose(1, node)
    assert outcomes(node) == [Outcome.ABORTED]
    assert cluster.checkpoint == {"step-00000001/state": "rank 0"}


def test_a_loss_in_the_first_step_is_not_waited_for(cluster):
    node, _ = start_first_step(cluster)
    lose(1, node)
    until(lambda: not node.status().can_survive, TIMEOUT)
    assert node.status().exit_info is None


def test_steps_are_redone_if_the_best_checkpoint_is_not_in_the_bucket(cluster):
    (node,) = start(cluster, SURVIVES.format(step=7, best=5), [0])
    lose(1, node)
    assert outcomes(node) == [Outcome.ABORTED] and not cluster.checkpoint
    assert "before the best checkpoint was stored" in node.status().warnings[0]


def test_a_rank_that_hangs_is_killed_at_the_limit(cluster, monkeypatch):
    monkeypatch.setattr(rescue, "MAX_STEP_SECONDS", 0.2)
    (node,) = start(cluster, SURVIVES.format(step="time.sleep(600)", best=None), [0])
    lose(1, node)
    assert outcomes(node) == [Outcome.ABORTED] and not cluster.checkpoint
    assert "did not finish its step" in node.status().warnings[0]


def test_ranks_save_and_restart_if_their_group_fails_with_no_node_lost(cluster, monkeypatch):
    monkeypatch.setattr(rescue, "BROKEN_SECONDS", 0.2)
    script = SURVIVES.format(step=7, best=None).replace("SAVE", "IN_PLACE")
    script = script.replace("while not", "send(protocol.Waiting(7, generation=1))\nwhile not")
    node = cluster.start(script, 0, 2, recover=True, in_place=True, keep_ranks=True)
    assert outcomes(node) == [Outcome.CRASHED] and node.kept is None
    assert "no node was lost" in node.status().exit_info.reason
    assert cluster.checkpoint == {"step-00000007/state": "rank 0"}


def commit(bucket, rank, step):
    files = [StoredFile(f"of-{rank}", 1, "", 0, f"key-{rank}-{step}")]
    survivor.commit(bucket, assignment(rank, 3), files, "path", Waiting(step), 0.0)
    head = checkpoints.head(bucket, 0)
    newest = checkpoints.read(bucket, 0, head.kept[-1].number)
    return [kept.step for kept in head.kept], newest.files[0].name


def test_the_highest_step_wins_then_node_0_and_a_later_generation_fences_all_off(bucket):
    (leader := ManifestLog(bucket, 0, 1, SavePolicy())).claim(0.0)
    leader.commit([], 0.0, step=2)
    assert commit(bucket, rank=1, step=5) == ([2, 5], "of-1")
    assert commit(bucket, rank=2, step=4) == commit(bucket, rank=2, step=5) == ([2, 5], "of-1")
    assert commit(bucket, rank=0, step=5) == ([2, 5], "of-0")
    with pytest.raises(Superseded):
        leader.commit([], 0.0, step=3)
    ManifestLog(bucket, 0, 2, SavePolicy()).claim(0.0)
    with pytest.raises(Superseded):
        commit(bucket, rank=2, step=6)


@pytest.fixture
def watch(bucket, monkeypatch):
    """`watch(rank, port)` starts a node of two. With `port`, the other seems to listen there."""
    monkeypatch.setattr(peers, "BEAT_SECONDS", 0.02)
    shared, started = Coordination(bucket, 0, 1), []

    def start_one(rank, port=None, timeout=0.2):
        if port:
            shared.post(PeerAddress("127.0.0.1", port), 1 - rank)
        started.append(PeerWatch(assignment(rank, 2, peer_timeout=timeout), shared))
        return started[-1]

    yield start_one
    for one in started:
        one.close()


@pytest.mark.parametrize("dies", [False, True])
def test_a_node_whose_heartbeats_stop_is_reported(watch, dies):
    with socket.create_server(("127.0.0.1", 0)) as server:
        node = watch(0, server.getsockname()[1], timeout=600 if dies else 1)
        with server.accept()[0] as connection:
            connection.sendall(b".")
            until(lambda: node.heard)
            if dies:
                server.close()
                connection.close()
            assert until(lambda: node.lost) == {1}


def test_a_node_that_has_never_been_heard_is_not_reported(watch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        node = watch(0, server.getsockname()[1])
        with server.accept()[0], server.accept()[0]:  # it has timed out, and tries again
            assert not node.lost


def test_a_node_that_ends_its_generation_is_not_reported(watch, monkeypatch):
    ended, listen = [], PeerWatch._listen
    monkeypatch.setattr(PeerWatch, "_listen", lambda *a: listen(*a) and not ended.append(a[0]))
    first, second = watch(0, timeout=600), watch(1, timeout=600)
    until(lambda: first.heard and second.heard)
    second.close()
    until(lambda: first in ended)
    assert not first.lost
