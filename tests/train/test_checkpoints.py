"""What a checkpoint holds, and what happens when it cannot be written or trusted."""

import copy
import io
import json
import math
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import threading
from collections import Counter, defaultdict, deque

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import Shard

import elastictrain as et
from elastictrain.common.protocol import Saved, Started, Written
from elastictrain.common.serialization import FormatError
from elastictrain.train.checkpoint import dcp, metadata
from elastictrain.train.checkpoint.dcp import FILE_BYTES
from elastictrain.train.export import export
from tests.train.fake_agents import note, set_control
from tests.train.scripts import distance, network, policy, train, weights


class Box:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def assortment():
    return {
        "plain": [None, True, 2**80, -0.5, float("inf"), "é", b"", b"\xff"],
        "kinds": {1: (2, {3}), (4, "5"): Counter(a=2), "dtype": torch.bfloat16},
        "recent": deque([1, 2], maxlen=2),
        "tensors": [torch.tensor(3), torch.ones(0, 2), torch.arange(6).view(2, 3).T],
        "half": torch.full((2,), 1.5, dtype=torch.bfloat16),
        "array": numpy.arange(3, dtype=numpy.uint32),
        "rate": numpy.float64(0.25),
    }


def grows(steps):
    run = et.init()
    box = Box(seen=defaultdict(list))
    run.track(box=box)
    note(restored=box.state)
    for step in run.steps(max_steps=steps):
        box.state["seen"][step.number].append("here")
        box.state |= assortment()


def test_state_that_grows_comes_back_whole(agents):
    agents.run(grows, 2, steps=2, control=policy())
    (restored,) = agents.run(grows, steps=3, control=policy())[0].notes("restored")
    assert restored.pop("seen") == {1: ["here"], 2: ["here"]}
    assert repr(restored) == repr(assortment() | {"rate": 0.25})


def has_an_unused_layer(steps):
    run = et.init()
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.register_parameter("unused", nn.Parameter(torch.ones(3)))
    model = run.wrap(model, find_unused_parameters=True)
    optimizer = torch.optim.Adam(model.parameters())
    run.track(model=torch.compile(model), optimizer=optimizer)
    note(counters=[int(state["step"]) for state in optimizer.state.values()])
    for step in run.steps(max_steps=steps):
        step.backward(model(torch.ones(2)).mean())
        optimizer.step()


def test_adam_counts_true_steps_with_tied_and_unused_parameters(agents):
    first, _ = agents.run(has_an_unused_layer, 2, steps=2, control=policy())
    export(agents.commit / "step-00000002", agents.folder / "all.pt")
    (second,) = agents.run(has_an_unused_layer, steps=3, control=policy())
    assert first.notes("counters") + second.notes("counters") == [[], [2, 2, 2]]
    model = torch.load(agents.folder / "all.pt", weights_only=True)["model"]
    assert model["0.weight"].data_ptr() == model["1.weight"].data_ptr()


def test_a_changed_learning_rate_or_order_draws_a_warning_and_a_decayed_one_does_not(agents):
    agents.run(train, max_steps=3, control=policy())
    (same,) = agents.run(train, max_steps=4, control=policy())
    (changed,) = agents.run(train, max_steps=5, lr=0.5, seed=1, control=policy())
    assert not re.search("Warning(?!: TypedStorage)", same.output)  # that one is older torch's own
    assert "learning rate [0.5], but the checkpoint's run began with [0.01]" in changed.output
    assert "shuffled by seed 0, and this one has 47 samples shuffled by seed 1" in changed.output


def test_a_checkpoint_of_something_else_is_refused(agents):
    agents.run(train, max_steps=1, control=policy())
    assert "`model` does not match the" in agents.run(train, kind="noisy", fails=True)[0].output
    assert "but not ['box']" in agents.run(grows, steps=2, fails=True)[0].output


def trains_during_a_write():
    run = et.init()
    box = Box(count=torch.zeros(()), steps=[])
    run.track(box=box)
    moved_on, real_save = threading.Event(), torch.save
    torch.save = lambda *arguments: moved_on.wait() and real_save(*arguments)
    for step in run.steps(max_steps=9):
        box.state["count"] += 1
        box.state["steps"].append(step.number)
        set_control(save_requests=1)
        if step.number == 3:
            moved_on.set()
            break


def test_training_goes_on_during_a_write_and_does_not_change_what_is_written(agents):
    agents.run(trains_during_a_write, control=policy())
    export(agents.commit / "step-00000001", agents.folder / "all.pt")
    saved = torch.load(agents.folder / "all.pt", weights_only=True)
    assert saved == {"box": {"count": 1, "steps": [1]}}


def runs_out_of_room():
    run = et.init()
    run.track(model=run.wrap(nn.Linear(300, 300)), other=run.wrap(nn.Linear(300, 300)))
    if run.rank == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    list(run.steps(max_steps=1))


def test_a_failed_write_on_one_rank_fails_all_and_is_not_announced(agents):
    for node in agents.run(runs_out_of_room, 2, fails=True):
        assert "Could not write the checkpoint" in node.output and "File too large" in node.output
        assert not node.events(Saved) and not list(node.folder.rglob("checkpoint.json"))


def is_large(steps, sizes, room=resource.RLIM_INFINITY):
    run = et.init()
    box = Box(parts=[torch.zeros(size, dtype=torch.uint8) for size in sizes])
    run.track(box=box)
    note(restored=[(int(part.min()), int(part.max())) for part in box.state["parts"]])
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    for _ in run.steps(max_steps=steps):
        for number, part in enumerate(box.state["parts"]):
            part += number + 1


def test_a_large_share_is_written_as_several_files_and_comes_back_whole(agents):
    sizes = [FILE_BYTES] * 3
    (node,) = agents.run(is_large, steps=1, sizes=sizes, control=policy())
    files = {path.relative_to(agents.commit).as_posix() for path in agents.commit.rglob("*.distcp")}
    *written, saved = node.events(Written, Saved)
    assert len(files) == 3 and {file.path for file in written} == files and type(saved) is Saved
    (node,) = agents.run(is_large, steps=1, sizes=sizes, control=policy())
    assert node.notes("restored") == [[(1, 1), (2, 2), (3, 3)]]


def in_blocks():
    shapes = [(1000,), (37, 29), (1, 2, 700), (5, 6, 7, 8), (0, 900), ()]
    tensors = [torch.arange(torch.Size(shape).numel()).double().view(shape) for shape in shapes]
    return [*tensors, tensors[1].t(), tensors[3].bfloat16()]


def has_tensors_larger_than_a_file(fresh):
    dcp.FILE_BYTES = 1000
    run = et.init()
    torch.manual_seed(0 if fresh else 1)
    model = nn.Linear(40, 51)
    torch.distributed.fsdp.fully_shard(model)
    box = Box(parts=in_blocks() if fresh else [])
    run.track(model=run.wrap(model), box=box)
    note(state=[model.weight.full_tensor().detach(), *box.state["parts"]])
    for _ in run.steps(max_steps=1):
        pass


def test_a_tensor_larger_than_a_file_is_stored_in_blocks_that_every_reader_joins(agents, tmp_path):
    first, _ = agents.run(has_tensors_larger_than_a_file, 2, fresh=True, control=policy())
    (expected,), folder = first.notes("state"), agents.commit / "step-00000001"
    stored = metadata.read_info(folder).tensors.values()
    assert max(math.prod(chunk.shape) for tensor in stored for chunk in tensor.chunks) <= 500
    export(folder, tmp_path / "ours.pt")
    ours = torch.load(tmp_path / "ours.pt")
    torch.testing.assert_close([ours["model"]["weight"], *ours["box"]["parts"]], expected)
    dcp_to_torch_save(folder, tmp_path / "theirs.pt")
    torch.testing.assert_close(torch.load(tmp_path / "theirs.pt")["model.weight"], expected[0])
    (node,) = agents.run(has_tensors_larger_than_a_file, fresh=False, control=policy())
    torch.testing.assert_close(node.notes("state"), [expected])


def test_one_file_of_several_that_cannot_be_written_fails_the_save(agents):
    sizes, room = [FILE_BYTES, FILE_BYTES // 4], FILE_BYTES // 2
    (node,) = agents.run(is_large, steps=1, sizes=sizes, room=room, fails=True)
    assert "Could not write the checkpoint" in node.output and "File too large" in node.output
    assert not node.events(Saved) and not list(node.folder.rglob("checkpoint.json"))


def with_the_writer_of_torch_2_9():
    writer, finish = dcp.FileSystemWriter, dcp.FileSystemWriter.finish
    writer.finish = lambda self, metadata, results: finish(self, copy.copy(metadata), results)
    train(max_steps=2)


def test_a_save_does_not_need_torch_to_fill_in_the_metadata_that_it_was_given(agents):
    agents.run(with_the_writer_of_torch_2_9, 2, control=policy())
    assert metadata.read_info(agents.commit / "step-00000002").tensors["model.0.weight"].chunks


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def checkpoint(agents):
    agents.run(train, max_steps=2, control=policy())
    return agents.commit / "step-00000002"


def edit(checkpoint, change):
    record = json.loads((checkpoint / "checkpoint.json").read_text())
    change(record)
    (checkpoint / "checkpoint.json").write_text(json.dumps(record))


def first_chunk(record):
    return record["tensors"]["model.0.weight"]["chunks"][0]


def test_a_malicious_metadata_pickle_is_never_run(agents, checkpoint, tmp_path):
    (checkpoint / ".metadata").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    export(checkpoint, tmp_path / "all.pt")
    assert agents.run(train, control=policy())[0].events(Started) == [Started(2, 5)]
    assert not (tmp_path / "sprung").exists()


def test_a_malicious_pickle_in_a_shard_is_refused(agents, checkpoint, tmp_path):
    trap = io.BytesIO()
    torch.save(Trap(tmp_path / "sprung"), trap)
    (checkpoint / "trap.distcp").write_bytes(trap.getvalue())
    edit(
        checkpoint, lambda r: first_chunk(r).update(file="trap.distcp", start=0, length=trap.tell())
    )
    assert "refused a shard that holds more than tensors" in agents.run(train, fails=True)[0].output
    with pytest.raises(FormatError, match="damaged"):
        export(checkpoint, tmp_path / "all.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["agents"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.update(format=99), "A later release wrote .* Upgrade elastictrain"),
        (lambda r: first_chunk(r).update(file="../a.distcp"), "is not the name of a shard"),
        (lambda r: first_chunk(r).update(file="gone.distcp"), "incomplete or damaged.*gone"),
        (lambda r: first_chunk(r).update(length=10**9), "is truncated"),
        (lambda r: r["objects"].update(model=["dtype", "a\ncos\nsystem"]), "damaged.*dtype"),
    ],
)
def test_an_unreadable_checkpoint_is_refused_clearly(agents, checkpoint, change, message):
    edit(checkpoint, change)
    with pytest.raises(FormatError, match=message) as refusal:
        export(checkpoint, agents.folder / "all.pt")
    (node,) = agents.run(train, fails=True)
    assert type(refusal.value).__name__ in node.output and not node.events(Started)


def test_a_folder_whose_write_never_finished_is_passed_over(agents, checkpoint):
    (agents.commit / "step-00000005").mkdir()
    (agents.commit / "step-00000005" / "__0_0.distcp").write_bytes(b"torn")
    assert agents.run(train, control=policy())[0].events(Started) == [Started(2, 5)]


def is_sharded_both_ways():
    run = et.init()
    model = network(nn.Linear(6, 5))
    torch.distributed.fsdp.fully_shard(model[2], shard_placement_fn=lambda p: Shard(p.ndim - 1))
    torch.distributed.fsdp.fully_shard(model)
    run.track(model=run.wrap(model), box=Box(**assortment()))
    list(run.steps(max_steps=1))
    note(weights=weights(model))


def test_export_needs_no_torch_and_joins_the_shards(agents, tmp_path):
    node, _, _ = agents.run(is_sharded_both_ways, 3)
    folder, file = agents.commit / "step-00000001", tmp_path / "all.pt"
    # Without site-packages, there is no torch to import.
    command = [sys.executable, "-S", "-m", "elastictrain.train.export", folder, file]
    subprocess.run(command, check=True, cwd=et.__path__[0] + "/..")
    saved = torch.load(file, weights_only=True)
    model = {key: tensor.numpy() for key, tensor in saved["model"].items()}
    assert distance(model, node.notes("weights")[0]) == 0
    array = torch.arange(3).to(torch.uint32)
    assert repr(saved["box"]) == repr(
        assortment() | {"recent": [1, 2], "array": array, "rate": 0.25}
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_tools_read_a_checkpoint(checkpoint, tmp_path):
    dcp_to_torch_save(checkpoint, tmp_path / "theirs.pt")
    export(checkpoint, tmp_path / "ours.pt")
    theirs, ours = (torch.load(tmp_path / f"{n}.pt", weights_only=True) for n in ("theirs", "ours"))
    assert torch.equal(theirs["model.0.weight"], ours["model"]["0.weight"])
