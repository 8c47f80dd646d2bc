"""Write and read tensors with torch.distributed.checkpoint."""

import dataclasses
import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import _save_state_dict, save
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor

from elastictrain.train.checkpoint import metadata as checkpoint_json
from elastictrain.train.checkpoint.metadata import CheckpointInfo, StoredTensor, TensorChunk
from elastictrain.train.checkpoint.state_json import dtype_name, dtype_named

# A save is written as files of about this size, so that the first are uploaded while the rest are
# written. A larger tensor is stored in blocks, as a sharded one is.
FILE_BYTES = 32 * 2**20
WRITER_THREADS = 4
MAX_PINNED_SHARE = 0.25  # of the node's memory

Offsets = tuple[int, ...]


def can_pin(sizes: Iterable[int]) -> bool:
    """Whether each rank of the node can afford pinned buffers of these sizes, in bytes.

    torch rounds each up to a power of two. Unpinned buffers take their own size, and copy slower.
    """
    rounded = sum(1 << (size - 1).bit_length() for size in sizes)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return rounded * int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= MAX_PINNED_SHARE * memory


def _blocks(tensor: torch.Tensor) -> dict[Offsets, torch.Tensor]:
    """Split a tensor along one dimension into views of about FILE_BYTES at most."""
    count = math.ceil(tensor.nbytes / FILE_BYTES)
    if count <= 1 or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return {(0,) * tensor.ndim: tensor}
    count = min(count, max(tensor.shape))
    cut = next(dim for dim, length in enumerate(tensor.shape) if length >= count)
    length = max(1, tensor.shape[cut] * FILE_BYTES // tensor.nbytes)
    return {
        tuple(index * length * (dim == cut) for dim in range(tensor.ndim)): block
        for index, block in enumerate(tensor.split(length, cut))  # type: ignore[no-untyped-call]
    }


class StagingBuffers:
    """Copies of this rank's tensors in host memory. The buffers are reused for every save."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._originals: dict[str, torch.Tensor] = {}
        self._buffers: dict[str, dict[Offsets, torch.Tensor]] = {}
        self._copied: torch.cuda.Event | None = None

    @torch.no_grad()
    def stage(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Copy `tensors` into the buffers. This is the only part of a save that blocks training."""
        old, self._buffers, self._originals = self._buffers, {}, {}
        own = {
            k: _blocks(t.to_local() if isinstance(t, DTensor) else t) for k, t in tensors.items()
        }
        pin = can_pin(b.nbytes for blocks in own.values() for b in blocks.values() if b.is_cuda)
        for key, tensor in tensors.items():
            earlier, self._buffers[key] = old.pop(key, {}), {}
            for offsets, block in own[key].items():
                buffer = earlier.pop(offsets, None)
                if buffer is None or (buffer.shape, buffer.dtype) != (block.shape, block.dtype):
                    pinned = pin and block.is_cuda
                    buffer = torch.empty(
                        block.shape, dtype=block.dtype, device="cpu", pin_memory=pinned
                    )
                self._buffers[key][offsets] = buffer.copy_(block, non_blocking=True)
            # The planner reads only their layout.
            if not isinstance(tensor, DTensor):
                tensor = torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
            self._originals[key] = tensor
        if self._device.type == "cuda":
            # The copies are queued before the next update, so only the writer needs to wait.
            self._copied = torch.cuda.current_stream(self._device).record_event()

    def write(
        self,
        folder: Path,
        info: CheckpointInfo,
        group: dist.ProcessGroup | None,
        durable: bool,
        on_file: Callable[[str], None] = lambda name: None,
    ) -> None:
        """Write the staged tensors, and return once the whole checkpoint is complete.

        Collective, unless `group` is None. `on_file` gets the name of each file that is complete.
        """
        if self._copied is not None:
            torch.cuda.set_device(self._device)  # a new thread starts on GPU 0
            self._copied.synchronize()
        originals, self._originals = self._originals, {}
        writer, planner = _Writer(folder, info, durable, on_file), _StagedPlanner(self._buffers)
        try:
            if group is None:  # `save` has no `no_dist` in torch 2.6
                _save_state_dict(originals, writer, no_dist=True, planner=planner)
            else:
                save(originals, storage_writer=writer, planner=planner, process_group=group)
        except CheckpointException as error:
            raise OSError(f"Could not write the checkpoint {folder}: {_causes(error)}") from None


def read(
    folder: Path, info: CheckpointInfo, targets: dict[str, torch.Tensor], group: dist.ProcessGroup
) -> None:
    """Load into `targets`, however the checkpoint was sharded. Every rank must call it."""
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    try:
        load(targets, storage_reader=_Reader(folder, info), planner=planner, process_group=group)
    except CheckpointException as error:
        raise checkpoint_json.damaged(folder, _causes(error)) from None


class _StagedPlanner(DefaultSavePlanner):
    def __init__(self, buffers: Mapping[str, Mapping[Offsets, torch.Tensor]]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._buffers = buffers
        self._by_index: dict[MetadataIndex, torch.Tensor] = {}

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        items = [block for item in plan.items for block in self._split(item)]
        self.plan = dataclasses.replace(plan, items=items)
        return self.plan

    def _split(self, item: WriteItem) -> Iterable[WriteItem]:
        key, data = item.index.fqn, item.tensor_data
        assert data
        for within, buffer in self._buffers[key].items():
            if len(self._buffers[key]) > 1:
                offsets = torch.Size(map(sum, zip(data.chunk.offsets, within, strict=True)))
                block = dataclasses.replace(data, chunk=ChunkStorageMetadata(offsets, buffer.shape))
                item = WriteItem(
                    MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=block
                )
            self._by_index[item.index] = buffer
            yield item

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return self._by_index[index]


class _Writer(FileSystemWriter):
    def __init__(
        self, folder: Path, info: CheckpointInfo, durable: bool, on_file: Callable[[str], None]
    ) -> None:
        super().__init__(folder, sync_files=durable, per_thread_copy_ahead=0)
        self._folder, self._info, self._on_file = folder, info, on_file

    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        files: list[list[WriteItem]] = [[]]
        size = 0
        for item in plan.items:
            length = planner.lookup_object(item.index).nbytes
            if size and size + length > FILE_BYTES:
                files.append([])
                size = 0
            files[-1].append(item)
            size += length
        parts = []
        for number, items in enumerate(files):  # torch ends each name with 0.distcp
            prefix = plan.storage_data.prefix + (f"{number}_" if number else "")
            named = dataclasses.replace(plan.storage_data, prefix=prefix)
            parts.append(dataclasses.replace(plan, items=items, storage_data=named))
        written: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        written.set_result(self._write_files(parts, planner))
        return written

    def _write_files(self, plans: list[SavePlan], planner: SavePlanner) -> list[WriteResult]:
        """In plain threads, since an executor takes no work once the script has reached its end."""
        remaining = iter(plans)
        results: list[WriteResult] = []
        errors: list[Exception] = []

        def work() -> None:
            try:
                for plan in remaining:
                    results.extend(self._write_file(plan, planner))
            except Exception as error:
                errors.append(error)

        threads = [threading.Thread(target=work) for _ in plans[1:WRITER_THREADS]]
        for thread in threads:
            thread.start()
        work()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]
        return results

    def _write_file(self, plan: SavePlan, planner: SavePlanner) -> list[WriteResult]:
        try:
            results: list[WriteResult] = super().write_data(plan, planner).wait()
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch.save hides a full disk behind it
                raise error.__context__ from None
            raise
        if results:
            self._on_file(results[0].storage_data.relative_path)
        return results

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Runs on rank 0, when all shards are written and before any rank's save returns."""
        metadata.planner_data = {}  # torch 2.6's `dcp_to_torch_save` fails on None
        super().finish(metadata, results)
        # Not from `metadata.storage_data`, which torch 2.9 sets only in a copy.
        locations = {one.index: one.storage_data for of_rank in results for one in of_rank}
        tensors = {
            key: _stored(key, entry, locations)
            for key, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata)
        }
        info = dataclasses.replace(self._info, tensors=tensors)
        checkpoint_json.write_info(self._folder, info, durable=self.sync_files)


def _stored(key: str, entry: TensorStorageMetadata, locations: Any) -> StoredTensor:
    chunks = []
    for chunk in entry.chunks:
        stored = locations[MetadataIndex(key, chunk.offsets)]
        offsets, shape = tuple(chunk.offsets), tuple(chunk.sizes)
        chunks.append(
            TensorChunk(stored.relative_path, stored.offset, stored.length, offsets, shape)
        )
    return StoredTensor(dtype_name(entry.properties.dtype), tuple(entry.size), tuple(chunks))


class _Reader(FileSystemReader):
    """Takes its metadata from checkpoint.json, where torch's reader would unpickle `.metadata`.

    It lists only tensors, which torch loads with `weights_only`; byte items would be unpickled.
    """

    def __init__(self, folder: Path, info: CheckpointInfo) -> None:
        super().__init__(folder)
        self._metadata = Metadata({}, storage_data={})
        for key, tensor in info.tensors.items():
            self._metadata.state_dict_metadata[key] = TensorStorageMetadata(
                TensorProperties(dtype_named(tensor.dtype)),
                torch.Size(tensor.shape),
                [
                    ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.shape))
                    for chunk in tensor.chunks
                ],
            )
            for chunk in tensor.chunks:
                self._metadata.storage_data[MetadataIndex(key, chunk.offsets)] = SimpleNamespace(
                    relative_path=chunk.file,
                    offset=chunk.start,
                    length=chunk.length,
                    transform_descriptors=None,
                )

    def read_metadata(self, *args: Any, **keywords: Any) -> Metadata:
        return self._metadata


def _causes(error: CheckpointException) -> str:
    rank, (cause, _) = min(error.failures.items(), key=lambda failure: failure[0])
    if type(cause).__name__ == "UnpicklingError":  # torch's text advises loading it unsafely
        return f"rank {rank} refused a shard that holds more than tensors"
    return f"on rank {rank}, {cause}"
