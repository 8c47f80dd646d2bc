"""One run of the simulation."""

import math
import random
import shutil
import tempfile
import weakref
from collections import Counter
from functools import cached_property
from pathlib import Path

from elastictrain.records import NodeState
from tests.simulation import faults, features, plan
from tests.simulation.bucket import Contents, SimulatedBucket
from tests.simulation.clock import START, Clock, require
from tests.simulation.cloud import Cloud
from tests.simulation.cluster import Cluster
from tests.simulation.hosts import Hosts
from tests.simulation.laptop import EXPERIMENT, Laptop
from tests.simulation.ledger import WatchedLedger
from tests.simulation.promises import Promises
from tests.simulation.user import User

TIMEOUT = 4 * 3600.0  # after the last fault, beyond the time that training takes
BACK_ENDS = {"aws": Cloud, "gcp": Cloud, "ssh": Hosts, "slurm": Cluster}
ON_LAPTOPS = ("offline", "no login", "wrong account")  # a controller has a role, in the cloud


class World:
    def __init__(self, chosen, seed=0, verbose=False, ledger=WatchedLedger):
        self.plan, self.random, self.clock = chosen, random.Random(seed), Clock(verbose)
        self.faults_end_at = START  # when the last fault is over
        self.seen = Counter()  # counts of what happened
        self.groups = {}
        self.crashes = Counter()  # that the script or its checkpoint really caused, by trial
        self.corrupted, self.ever_corrupted = {}, set()
        self.least_quota, self.most_nodes = math.inf, 0
        self._outages = {}
        self.newest = {}  # by trial, the last commit, in whichever bucket it was made
        self.instances, self.billing, self.by_node = [], [], {}
        self._back_ends, self._storage = {}, {}
        self.hosts = []  # every laptop and controller
        self.laptop = self.acting = Laptop(
            self, ledger
        )  # the user's, and the one that makes a call
        self.controller, self.was_adopted = None, False
        self.promises = Promises(self)
        self.user = User(self)
        self.clock.after(0, self.user.launch)

    def backend(self, name):
        if name not in self._back_ends:
            self._back_ends[name] = BACK_ENDS[name](self, name)
        return self._back_ends[name]

    def storage(self, bucket):
        if bucket.url not in self._storage:
            self._storage[bucket.url] = Contents(self, bucket.url)
        return self._storage[bucket.url]

    @property
    def cloud(self):
        return self.backend(self.plan.cloud)

    @property
    def contents(self):
        """Of the bucket that the user's ledger names."""
        if not self.user.launched:
            return self.storage(self.cloud.bucket(None, None))
        return self.storage(self.laptop.ledger.experiment(EXPERIMENT).bucket)

    @cached_property
    def node_bucket(self):
        return SimulatedBucket(self.contents, self.bucket_fails)

    @cached_property
    def folder(self):
        """For the files of commands and batch jobs. It is deleted with the world."""
        path = tempfile.mkdtemp(prefix="etrain-simulation-")
        weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        return Path(path)

    @property
    def owner(self):
        """The laptop or controller that runs the supervisor."""
        return self.controller if self.controller and self.controller.supervisor else self.laptop

    def notify(self):
        for host in self.hosts:
            host.notify()

    @classmethod
    def seeded(cls, seed, verbose=False, feature=None):
        drawing = random.Random(f"plan {seed}")
        world = cls(plan.draw(drawing), seed, verbose)
        drawn = faults.draw(drawing, world.plan)
        # From a generator of their own, so that a new feature changes no other seed.
        more = random.Random(f"features {seed}")
        drawn += features.draw(more, world.plan, drawn, feature)
        world.clock.log("plan", world.plan)
        for time, fault in drawn:
            world.inject(time, fault)
        return world

    def inject(self, time, fault, *arguments):
        def begin():
            self.clock.log("fault", fault.__name__)
            self.seen[fault.__name__] += 1
            self.most_nodes = max(self.most_nodes, self.plan.sizes[0])
            fault(self, *arguments)
            self.most_nodes = max(self.most_nodes, self.plan.sizes[0])
            self.ever_corrupted |= self.corrupted.keys()

        self.extend_faults(START + time)
        self.clock.at(START + time, begin)

    def run(self):
        while self.user.outcome is None:
            self.tick()
        for host in self.hosts:
            if isinstance(host.ledger, WatchedLedger):
                host.ledger.check_records()
        return self

    def tick(self):
        alive = (
            self.clock.tick() and self.clock.now < self.faults_end_at + self.plan.seconds + TIMEOUT
        )
        require(alive and self.user.resumes < 12, "the run does not end")

    def extend_faults(self, time):
        self.faults_end_at = max(self.faults_end_at, time)

    def until(self, seconds, undo, *arguments):
        self.extend_faults(self.clock.now + seconds)
        self.clock.after(seconds, undo, *arguments)

    def outage(self, name, seconds):
        self._outages[name] = self.clock.now + seconds
        self.until(seconds, self.notify)

    def during(self, outage, chance=1.0):
        spared = outage in ON_LAPTOPS and self.acting.is_controller
        return self.is_on(outage) and not spared and self.random.random() < chance

    def is_on(self, outage):
        return self.clock.now < self._outages.get(outage, 0)

    def end_of(self, outage):
        return self._outages[outage]

    def bucket_fails(self):
        return self.during("flaky bucket", 0.3)

    def needs_watching(self):
        """Whether the mere passing of seconds may call for action."""
        lowered = (one for one in self.promises.under_lowered_limits if not one.offer.traits.batch)
        if any(one.alive and not one.agent.desired for one in lowered):
            return True
        if self.cloud.listing_lag and any(o.up and not o.agent.desired for o in self.cloud.billing):
            return True  # the next listing may show it, and no event says so
        if any(one.up and one.preempted_at and not one.agent.connected for one in self.billing):
            return True  # only a fresh heartbeat shows that it is still at work
        if any(group.is_slow_to_stop for group in self.groups.values()):
            return True  # a lost connection counts from the last pass that saw it
        if self.controller and self.laptop.ledger.pending_requests(EXPERIMENT):
            return True  # a controller that does not apply them is terminated
        if any(
            h.supervisor and not (h.asleep or h.is_controller or h is self.laptop)
            for h in self.hosts
        ):
            return True  # it has yet to learn of the adoption
        nodes = self.owner.ledger.nodes(EXPERIMENT, "node")
        if any(not node.machine and node.state == NodeState.TERMINATING for node in nodes):
            return True  # a request without an answer counts as billing until listings rule it out
        if self.plan.promised:
            training = [g for g in self.groups.values() if g.phase == "training"]
            return not any(g.parts[0].agent.instance.spot for g in training)
        return any(one.alive and one.agent.silent and not one.given_up for one in self.billing)
