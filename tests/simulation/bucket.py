"""The product's `Bucket` over a dict that can fail, and that watches over the commits."""

from types import SimpleNamespace

from obstore import exceptions

from elastictrain.common.protocol import AgentStatus
from elastictrain.common.serialization import loads
from elastictrain.storage import layout
from elastictrain.storage.bucket import Bucket
from elastictrain.storage.checkpoints import Manifest
from tests.simulation.clock import require

SAVED_ALONE = "whole"  # the name of a survivor's only file


class Contents:
    """What the bucket really holds."""

    def __init__(self, world, url):
        self._world, self.url = world, url
        self.objects = {}
        self.records = {}  # as they were before encoding, which would take most of the time
        self.heartbeats = {}  # by key, a function that gives the last one
        self.manifests = {}  # by trial, every manifest

    def last_commit(self, trial):
        return next((m for m in reversed(self.manifests.get(trial, [])) if m.commit), None)

    def kept_files(self, trial):
        manifests = self.manifests.get(trial)
        kept = manifests[-1].kept if manifests else ()
        return {file.key for commit in kept for file in manifests[commit.number - 1].files}

    def created(self, key, manifest):
        trial = int(key.split("/")[1])
        manifests = self.manifests.setdefault(trial, [])
        require(manifest.number == len(manifests) + 1, f"{key} replaced a manifest, or left a gap")
        if manifests:
            last = manifests[-1]
            own = manifest.nonce == last.nonce or not manifest.commit
            if [file.name for file in manifest.files] == [SAVED_ALONE]:
                # Any survivor may commit, but never to go back.
                own = not last.commit or last.commit.step <= manifest.commit.step
            require(own and manifest.generation >= last.generation, f"{key} is a stale writer's")
        manifests.append(manifest)
        require(self.kept_files(trial) <= self.objects.keys(), f"{key} keeps a torn checkpoint")
        if manifest.commit and self is self._world.contents:
            self._world.newest[trial] = manifest

    def copied(self, key, data):
        manifest = self.records[key] = loads(data, Manifest.FORMAT, Manifest)
        manifests = self.manifests.setdefault(int(key.split("/")[1]), [])
        manifests[manifest.number - 1 : manifest.number] = [manifest]

    def delete(self, key):
        if key.startswith("trials/"):
            trial = int(key.split("/")[1])
            if self is self._world.contents:
                needed = "/manifests/" in key or key in self.kept_files(trial)
                require(not needed, f"{key} was still needed")
            elif "/manifests/" in key:
                self.manifests.pop(trial, None)
        self.objects.pop(key, None)
        self.records.pop(key, None)

    def lose(self, trial):
        """As when a lifecycle rule, or a person, deletes a trial's folder."""
        for stored in (self.objects, self.records):
            for key in [key for key in stored if key.startswith(f"trials/{trial}/")]:
                del stored[key]
        self.manifests.pop(trial, None)


class Store:
    """The part of obstore that `Bucket` uses, as one client sees it."""

    def __init__(self, contents, fails):
        self._contents, self._fails = contents, fails
        self.record = None  # what is being created

    def reach(self):
        if self._fails():
            raise exceptions.GenericError("the bucket did not answer")

    def get(self, key):
        self.reach()
        if (data := self._contents.objects.get(key)) is None:
            raise FileNotFoundError(key)
        return SimpleNamespace(bytes=lambda: data)

    def get_range(self, key, start, end):
        return self.get(key).bytes()[start:end]

    def put(self, key, data, mode="overwrite", **options):
        self.reach()
        contents = self._contents
        if mode == "create" and key in contents.objects:
            raise exceptions.AlreadyExistsError(key)
        contents.objects[key] = data if isinstance(data, bytes) else b"a file"
        if "/manifests/" in key and self.record is None:
            contents.copied(key, data)
        elif "/manifests/" in key:
            contents.records[key] = self.record
            contents.created(key, self.record)
        self.reach()  # the reply may be lost too

    def list(self, prefix, chunk_size):
        self.reach()
        objects, prefix = self._contents.objects.items(), f"{prefix}/" if prefix else ""
        found = [{"path": k, "size": len(v)} for k, v in objects if k.startswith(prefix)]
        return SimpleNamespace(collect=lambda: found)


class SimulatedBucket(Bucket):
    def __init__(self, contents, fails):
        super().__init__(Store(contents, fails), f"{contents.url}/sim")
        self._contents = contents

    def parent(self):
        return SimulatedBucket(Contents(None, self._contents.url), bool)  # it has no data sets

    def chunks(self, key, size):
        yield self.get_range(key, 0, size)

    def create(self, key, record):
        self._store.record = record
        return super().create(key, record)

    def read(self, key, kind):
        self._reach(key)
        if kind is AgentStatus:
            return self._contents.heartbeats.get(key, lambda: None)()
        return self._contents.records.get(key)

    def write(self, key, record):
        if isinstance(record, Manifest):
            self._store.record = record
            super().write(key, record)
        else:
            require(key in (layout.EXPERIMENT, layout.OWNER), f"{key} is not simulated")
            self._reach(key)
            self._contents.records[key] = record

    def delete(self, keys):
        for key in keys:
            self._reach(key)
            self._contents.delete(key)

    def _reach(self, key):
        try:
            self._store.reach()
        except exceptions.GenericError:
            with self._call(key):
                raise
