"""The user, who runs the product's `resume`, `move` and `adopt`, and submits other requests."""

import math
from contextlib import suppress

from elastictrain.api import adopt, changes, move, resume
from elastictrain.common.errors import BadInput, Failure
from elastictrain.records import (
    FINAL_STATES,
    Experiment,
    State,
    SupervisedBy,
    Trial,
    UserRequest,
    Version,
)
from elastictrain.storage import layout
from elastictrain.storage.bucket import BucketError
from elastictrain.supervisor import user_requests
from elastictrain.version import VERSION
from provisioners.errors import CloudError
from tests.simulation.clock import require
from tests.simulation.commands import Interrupted, shell
from tests.simulation.laptop import EXPERIMENT, Laptop
from tests.simulation.plan import CLOUDS, SIZES


class User:
    def __init__(self, world):
        self._world, self._clock = world, world.clock
        self.launched = self.is_adopting = self._has_lost_checkpoints = False
        self._knows_of_the_stop = False
        self._checkpoint = None  # for the next resume
        self.asked_for = set()
        self.resumes = 0
        self.outcome = None
        self._first_limits = dict(world.plan.limits)

    @property
    def _ledger(self):
        return self._world.laptop.ledger

    @property
    def _experiment(self):
        return self._ledger.experiment(EXPERIMENT)

    @property
    def active_seconds(self):
        experiment = self._experiment
        this_run = 0 if experiment.inactive else self._clock.now - experiment.resumed_at
        return experiment.active_seconds + this_run

    def launch(self):
        plan, now = self._world.plan, self._clock.now
        bucket = self._world.cloud.bucket(None, None)
        experiment = Experiment(
            *(EXPERIMENT, "simulated", plan.spec().model_dump_json(), "ledger", plan.cloud),
            *("account", bucket, None, (Version(1, now, "first", "", agent=VERSION),)),
            created_at=now,
            resumed_at=now,
            hold_seconds=plan.hold_seconds,
            owner=SupervisedBy.CONTROLLER_PENDING if plan.controller else SupervisedBy.HERE,
        )
        self._ledger.add(experiment)
        if not plan.search:
            self._ledger.add(Trial(EXPERIMENT, 0))
        self.launched, contents = True, self._world.contents
        contents.objects |= {layout.AGENT: b"agent", layout.code("first"): b"code"}
        contents.records[layout.EXPERIMENT] = self._ledger.snapshot(EXPERIMENT, now)
        self._world.laptop.start()

    def resize(self, sizes=None):
        world = self._world
        if (
            self._is_awake()
            and not world.plan.search
            and self._experiment.wanted not in FINAL_STATES
        ):
            world.plan.sizes = sizes or world.random.choice(SIZES)
            self._request(spec=world.plan.spec().model_dump_json())

    def set_limits(self, force=False, **limits):
        """As `resume --set` does for a running experiment. None removes a limit."""
        world, laptop = self._world, self._world.laptop
        if State.CANCELLED in self.asked_for:
            return  # the command says that it is over
        if force and laptop.asleep:
            self._clock.at(laptop.wakes_at + 1, lambda: self.set_limits(force, **limits))
        elif force or (self._is_awake() and self._experiment.wanted == State.RUNNING):
            self._clock.log("user", f"sets {limits}")
            before = world.plan.spec()
            self._change_limits(limits)
            world.extend_faults(self._clock.now)
            if laptop.supervisor:
                laptop.stop()
                laptop.start()
            self._request(spec=world.plan.spec().model_dump_json())
            if self._experiment.owner == SupervisedBy.CONTROLLER:
                change = changes.compare(self._experiment, before, world.plan.spec())
                self._renew_controller(change, self._clock.now + changes.CONTROLLER_SECONDS)

    def _renew_controller(self, change, wait_until):
        """Once the controller has applied the change, or the command has stopped waiting."""
        if not self._is_awake():
            return
        if self._ledger.pending_requests(EXPERIMENT) and self._clock.now < wait_until:
            self._clock.after(1, self._renew_controller, change, wait_until)
        else:
            with suppress(Interrupted), shell(self._world, self._world.laptop) as workspace:
                changes.renew_controller(workspace, EXPERIMENT, change)
            self._world.laptop.notify()

    def _change_limits(self, changes):
        plan = self._world.plan
        limits = {key: value for key, value in (plan.limits | changes).items() if value is not None}
        self._world.promises.limits_change(plan.limits, limits)
        plan.limits = limits

    def pause(self):
        if self._is_awake() and self._experiment.wanted == State.RUNNING:
            self.asked_for.add(State.PAUSED)
            self._request(state=State.PAUSED)
            if self._world.random.random() < 0.3:
                self._clock.after(self._world.random.uniform(0, 30), self.resume)

    def cancel(self):
        if self._is_awake() and not self._experiment.inactive and self._world.random.random() < 0.5:
            self.asked_for.add(State.CANCELLED)
            self._request(state=State.CANCELLED)

    def simulated_preemption(self, machine, notice):
        ready = [node.id for node in self._ledger.nodes(EXPERIMENT, "node") if node.ready_at]
        if self._is_awake() and machine.node in ready:
            machine.had_fault = True
            self._request(preempt_node=machine.node, preempt_at=self._clock.now + notice)
            self._clock.after(notice, self._world.notify)

    def find_inactive(self):
        """Fix whatever stopped the run, and resume it."""
        world, experiment = self._world, self._experiment
        if (
            self._knows_of_the_stop and experiment.state not in FINAL_STATES
        ):  # from before an adoption
            self._clock.after(60, self.resume)
            return
        self._clock.log("user", f"finds it {experiment.state}: {experiment.reason}")
        world.promises.inactive(experiment)
        if experiment.state in FINAL_STATES:
            self.outcome = experiment.state
            return
        world.seen[f"it was resumed from {experiment.state}"] += 1
        for limit in ("budget", "max_time"):
            if f"limits.{limit}" in (experiment.reason or ""):
                spent = experiment.active_seconds if limit == "max_time" else 0
                raised = 2 * world.plan.limits[limit] + spent
                if world.seen[f"lower_{limit}"]:
                    raised += self._first_limits.get(limit, 3600 if limit == "max_time" else 3)
                self._change_limits({limit: raised})
        if "quota" in (experiment.reason or ""):
            world.cloud.quotas["east"] = max(world.cloud.quotas.get("east", math.inf), 4)
        if experiment.state == State.FAILED:
            world.corrupted.clear()
        if "--checkpoint none" in (experiment.reason or ""):
            self._checkpoint = "none"
        refused = "checkpoints are kept" in (experiment.reason or "")
        faults_end_at = world.faults_end_at if refused or experiment.state == State.FAILED else 0
        self._clock.at(
            max(faults_end_at, self._clock.now) + world.random.uniform(1, 100), self.resume
        )

    def resume(self):
        experiment, now, laptop = self._experiment, self._clock.now, self._world.laptop
        if laptop.asleep:
            self._clock.at(laptop.wakes_at + 1, self.resume)
        elif experiment.wanted in (State.PAUSED, State.FAILED) and not self.is_adopting:
            self._clock.log("user", f"resumes with {self._world.plan.limits}")
            if experiment.inactive and not self._resume_by_command():
                self._world.until(self._world.random.uniform(30, 300), self.resume)
                return
            self.resumes, self._knows_of_the_stop = self.resumes + 1, False
            self.asked_for.discard(State.PAUSED)
            self._world.extend_faults(now)
            if not experiment.inactive:
                laptop.stop()
                self._request(state=State.RUNNING, spec=self._world.plan.spec().model_dump_json())
                laptop.start()

    def _resume_by_command(self):
        """Do what is planned for this stop. Returns whether the experiment runs again."""
        world, plan = self._world, self._world.plan
        action = plan.at_stops[0] if plan.at_stops else "resume"
        if action in ("adopt", "lose checkpoints"):
            plan.at_stops.pop(0)
            self.adopt() if action == "adopt" else self._lose_checkpoints()
            return False
        self._request(spec=plan.spec().model_dump_json())
        is_move = action not in ("resume", "update")
        if is_move and world.is_on("wrong account"):
            return False  # that account would become the experiment's
        calls = world.random.choice((-1, world.random.randrange(120))) if is_move else -1
        before = self._experiment
        try:
            with shell(world, world.laptop, calls) as workspace:
                if is_move:
                    overrides = ["supervisor=local"] * (action not in CLOUDS)
                    move.move(workspace, EXPERIMENT, action, overrides, False, self._checkpoint)
                else:
                    resume.resume(workspace, EXPERIMENT, (), action == "update", self._checkpoint)
        except Interrupted:
            world.seen["a move was interrupted"] += 1
        except (BadInput, Failure, CloudError) as error:
            self._clock.log("user", f"is told: {error}")
            self._follow_advice(error, action)
        after = self._experiment
        if after.inactive:
            require(after.bucket == before.bucket, "a move that failed has changed the bucket")
            if world.random.random() < 0.3:  # the user gives that up
                del plan.at_stops[:1]
            return False
        world.seen["a move"] += after.cloud != before.cloud
        world.seen["an update"] += after.version.code != before.version.code
        plan.cloud, plan.controller = after.cloud, after.settings["supervisor"] == "cloud"
        consent = self._checkpoint or not self._has_lost_checkpoints
        require(consent, "it was resumed without its checkpoints, and without saying so")
        self._has_lost_checkpoints = False
        if self._checkpoint:
            world.newest.clear()
            world.corrupted.clear()
        self._checkpoint = None
        del plan.at_stops[:1]
        return True

    def _follow_advice(self, error, action):
        if "--checkpoint none" in str(error):
            require(self._world.seen["checkpoints were lost"], f"a resume was refused: {error}")
            self._world.seen["a resume was refused"] += 1
            self._checkpoint = "none"
        elif "no move from here put it there" in str(error):
            require(self._world.was_adopted, f"a move was refused: {error}")
            self._world.seen["a copy was in the way of a move"] += 1
            # The first laptop's move had left it. The user deletes it, and tries again.
            copy = self._world.storage(self._world.backend(action).bucket(None, None))
            require(copy is not self._world.contents, f"the run itself is in the way: {error}")
            for stored in (copy.objects, copy.records, copy.manifests):
                stored.clear()
        elif "limits.max_price" in str(error):
            del self._world.plan.at_stops[:1]
        else:
            expected = isinstance(error, BucketError | CloudError) or "did not answer" in str(error)
            require(expected or "these credentials" in str(error), f"{action} failed: {error}")

    def _lose_checkpoints(self):
        world = self._world
        if any(one.alive and one.given_up for one in world.instances):
            return  # the simulated bucket cannot hold the gap that its next manifest would leave
        if not world.plan.search and (last := world.newest.pop(0, None)):
            world.seen["checkpoints were lost"] += 1
            world.contents.lose(0)
            unseen = world.seen["flaky bucket"] or world.promises.came_after_its_generation(last)
            # A ledger that could never read them cannot miss them.
            self._has_lost_checkpoints = not unseen or bool(self._ledger.checkpoints(EXPERIMENT))
            world.corrupted.clear()

    def adopt(self, old_is_lost=False):
        """Run `etrain gc --adopt` on a new laptop."""
        world, old = self._world, self._world.laptop
        experiment = self._experiment
        snapshot = world.contents.records[layout.EXPERIMENT]
        new = Laptop(world, name=f"laptop{len(world.hosts)}")
        try:
            with shell(world, new) as workspace:
                adopt.adopt(workspace, experiment.bucket, snapshot)
        except BucketError:
            self._clock.log("user", "cannot adopt it yet")
            self._world.until(60, self.adopt, old_is_lost)
            self.is_adopting = True
            return
        self._clock.log("user", "has adopted it")
        world.seen["an adoption"] += 1
        world.laptop, world.was_adopted, self.is_adopting = new, True, False
        world.extend_faults(self._clock.now)
        if old_is_lost:
            old.stop()
            old.start = lambda: None
        old.notify()
        if new.ledger.experiment(EXPERIMENT).settings != experiment.settings:
            self._request(spec=world.plan.spec().model_dump_json())
        before_resume = snapshot.history.experiment.resumed_at < experiment.resumed_at
        is_known = experiment.inactive or self._knows_of_the_stop or before_resume
        self._knows_of_the_stop = is_known and self._experiment.wanted != State.RUNNING
        if self._experiment.inactive:
            self.find_inactive()

    def _is_awake(self):
        return not (self._world.laptop.asleep or self.is_adopting)

    def _request(self, **what):
        user_requests.submit(self._ledger, UserRequest(EXPERIMENT, **what), self._clock.now)
        self._world.laptop.notify()
