"""An experiment that is in two places, or that two installs know."""

import time
from dataclasses import replace

import pytest

from elastictrain.api import adopt, cleanup, copies
from elastictrain.api.workspace import Workspace
from elastictrain.common.home import Home
from elastictrain.records import Snapshot
from elastictrain.storage import layout
from elastictrain.supervisor import ownership
from provisioners.types import GIVEN_UP, Bucket
from tests.report.factory import ExperimentFactory


@pytest.fixture
def recorded(tmp_path):
    return ExperimentFactory(tmp_path).simple([1.0])


@pytest.fixture
def workspace(tmp_path, recorded):
    return Workspace(home=Home(tmp_path / "home"))


def publish(workspace, identity, folder, resumed_later=0, written_at=0):
    """Write the experiment's snapshot into `folder`, and return the experiment as it is there."""
    snapshot = workspace.ledger.snapshot(identity, written_at)
    ours, place = snapshot.history.experiment, Bucket(folder.as_uri(), "us-east-1")
    there = replace(ours, bucket=place, resumed_at=ours.resumed_at + resumed_later)
    history = replace(snapshot.history, experiment=there)
    workspace.bucket(there).write(layout.EXPERIMENT, replace(snapshot, history=history))
    return there


def adoptable(workspace, *places):
    """The URLs that `gc` offers to adopt from, if the cloud has the buckets of `places`."""

    class Cloud:
        def buckets(self):
            return [place.bucket for place in places]

    workspace.provisioner = lambda name: Cloud()
    return [place.url for place, _ in adopt.find_adoptable(workspace, ["aws"], None)]


@pytest.mark.parametrize("later", [{"resumed_later": 60}, {"written_at": 60}])
@pytest.mark.parametrize("names", ["ab", "ba"])
def test_only_the_later_of_two_copies_is_adopted(tmp_path, workspace, recorded, later, names):
    source = publish(workspace, recorded.id, tmp_path / names[0])
    target = publish(workspace, recorded.id, tmp_path / names[1], **later)
    (home := tmp_path / "new").mkdir()
    assert adoptable(Workspace(home=Home(home)), source, target) == [target.bucket.url]


def test_a_known_experiment_is_offered_only_with_a_later_state(tmp_path, workspace, recorded):
    own = publish(workspace, recorded.id, tmp_path / "bucket")
    assert adoptable(workspace, own, publish(workspace, recorded.id, tmp_path / "backup")) == []
    later = publish(workspace, recorded.id, tmp_path / "moved", resumed_later=60)
    assert adoptable(workspace, own, later) == [later.bucket.url]


def test_an_experiment_that_was_adopted_while_inactive_can_be_taken_back(
    tmp_path, workspace, recorded
):
    own = publish(workspace, recorded.id, tmp_path / "bucket")
    recorded.bucket.write(layout.OWNER, ownership.OwningLedger("other"))
    [url] = adoptable(workspace, own)
    adopt.adopt(workspace, own.bucket, recorded.bucket.read(layout.EXPERIMENT, Snapshot))
    ownership.check_owner(recorded.bucket, own, workspace.ledger.id)
    assert url == own.bucket.url and adoptable(workspace, own) == []
    assert len(workspace.ledger.history(recorded.id).generations) == 1


def test_the_first_install_still_sees_an_adoption_after_a_move(tmp_path, workspace, recorded):
    source = publish(workspace, recorded.id, tmp_path / "source")
    bucket = workspace.bucket(source)
    bucket.write(layout.OWNER, ownership.OwningLedger(workspace.ledger.id))
    copies.record(workspace, source)
    assert copies.delete_others(workspace, workspace.ledger.experiment(recorded.id)) == []
    assert list(bucket.sizes("")) == [layout.OWNER]
    with pytest.raises(ownership.AdoptedElsewhere):
        ownership.check_owner(bucket, source, "the first install")


@pytest.mark.parametrize("then", ["it expires", "rm"])
def test_the_old_manifests_stay_while_a_node_may_still_run(tmp_path, workspace, recorded, then):
    ledger, source = workspace.ledger, publish(workspace, recorded.id, tmp_path / "source")
    experiment, [node] = ledger.experiment(recorded.id), ledger.history(recorded.id).nodes
    machine = replace(node.machine, reason=GIVEN_UP, tags=replace(node.machine.tags, expires_at=0))
    ledger.change(node, machine=machine, expires_at=time.time() + 3600)
    bucket = workspace.bucket(source)
    for key in (layout.manifest(0, 1), f"{layout.save(0, 1, 1)}/weights"):
        bucket.put(key, b"stored")
    copies.record(workspace, source)
    copies.delete_others(workspace, experiment)
    assert list(bucket.sizes("")) == [layout.manifest(0, 1)]

    if then == "rm":
        cleanup.delete(workspace, experiment)
    else:
        ledger.change(node, expires_at=0)
        copies.delete_others(workspace, experiment)
    assert not (tmp_path / "source" / recorded.id).exists()
