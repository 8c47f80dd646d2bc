"""The design's promises, checked against what really happened. Commits are checked in bucket.py."""

import math

from elastictrain.policy import (
    controller,
    cutoff,
    estimates,
    gpu_faults,
    repeated_failures,
    scaling,
)
from elastictrain.policy.budget import MAX_TTL, MIN_TTL_IN_RESTARTS, SPOT_MARGIN, max_cost
from elastictrain.records import ENDED_STATES, NodeState, State, TerminationReason, TrialState
from tests.simulation.clock import START, require
from tests.simulation.cloud import EXTRAS_PRICE, LATEST_END, ON_DEMAND_PRICE, ZONES
from tests.simulation.laptop import EXPERIMENT

MOST_MACHINES = 60  # for each node of a group; more is a loop that pays for nothing
# What the supervisor could not see counts against a budget at its worst.
_UNOBSERVED = ("sleep", "crash", "offline", "no login", "wrong account", "partition")
# What may keep a lowered limit from reaching a node, or the node from being terminated.
_BLOCKING = (*_UNOBSERVED, "throttling", "slow calls", "stale_listings", "unreachable_zone")
_BLOCKING += ("stale_generation", "lost replies")
DELIVERY_SECONDS = 5.0  # from a change of limits until every connected agent has received it
CONFIRM_SECONDS = 300.0  # from the last fault until a blocked controller has ended
RETRY_SECONDS = 600.0  # for which a run that was training must retry after any launch failure
USUAL_START_SECONDS = 240.0  # from a request to the first step, at most, without a fault
_FROM_ZERO = (
    "starts from the beginning",
    "started from the beginning",
    "Starting without a checkpoint",
)
_ON_PURPOSE = (None, TerminationReason.RELEASED)


class Promises:
    def __init__(self, world):
        self._world = world
        self._restarts = {}  # by trial, the generation and time of its last start from 0 again
        self._earlier_limits = []  # each with the time at which it was replaced
        self.under_lowered_limits = []  # machines
        self._lowered_at = -math.inf
        self._delivered = True  # all of them have received the last change
        self._unavoidable = 0.0  # dollars, when a budget came too late
        self._end_by = {}  # by machine, under a lowered max_time

    @property
    def _cloud(self):
        return self._world.cloud

    @property
    def _ledger(self):
        return self._world.owner.ledger

    def limits_change(self, old, new):
        world, now = self._world, self._world.clock.now
        self._earlier_limits.append((now, old))
        lowered = {n for n in ("budget", "max_time") if new.get(n, math.inf) < old.get(n, math.inf)}
        if "max_time" not in lowered and new.get("max_time") != old.get("max_time"):
            self._end_by = {}
        if not lowered:
            return
        self.under_lowered_limits = list(self._cloud.billing)
        self._delivered, self._lowered_at = False, now
        world.clock.after(DELIVERY_SECONDS, self._check_delivery, len(self._earlier_limits))
        if "budget" in lowered:
            end = now + DELIVERY_SECONDS + cutoff.OVERSPENT_SECONDS + LATEST_END
            unsent = [n for n in self._ledger.history(EXPERIMENT).billing if not n.machine]
            self._unavoidable = sum(self._cost_until(one, end) for one in self._cloud.instances)
            self._unavoidable += len(unsent) * ON_DEMAND_PRICE * 120 / 3600
            controllers = [one for one in self._cloud.billing if one.is_controller]
            self._unavoidable += sum(o.offer.hourly for o in controllers) * CONFIRM_SECONDS / 3600
            # The price may still rise while a machine shuts down, or in its first minute.
            ends = [max(o.ended_at, o.created_at + 60) for o in self._cloud.instances if o.ended_at]
            ending = sum(max(0.0, end - now) for end in ends)
            self._unavoidable += ending * ON_DEMAND_PRICE * (SPOT_MARGIN - 1) / 3600
        if "max_time" in lowered:
            left = max(new["max_time"] - world.user.active_seconds, cutoff.SAVE_SECONDS)
            self._end_by = dict.fromkeys(self._cloud.billing, now + left + 60)
            world.clock.after(left + DELIVERY_SECONDS, world.notify)  # this pass is never left out

    def _check_delivery(self, changes):
        nodes = self._ledger.history(EXPERIMENT).billing
        machines = [self._cloud.by_node.get(node.id) for node in nodes]
        connected = all(one and one.agent.connected for one in machines)
        connected &= not self._world.laptop.ledger.pending_requests(EXPERIMENT)
        self._delivered |= connected and changes == len(self._earlier_limits)

    def _loosest_limits(self, since):
        """Of those that have been in force since then."""
        limits = self._world.plan.limits
        every = [limits, *(old for until, old in self._earlier_limits if until >= since)]
        return {n: max(one[n] for one in every) for n in limits if all(n in one for one in every)}

    def _check_limits_held(self, spent):
        """A lowered limit needs a supervisor that can reach the agents or the cloud, but once the
        agents have received it, it needs nothing but them."""
        world = self._world
        blocked = any(world.seen[fault] for fault in _BLOCKING)
        if self.under_lowered_limits and blocked and (not self._delivered or world.seen["freeze"]):
            self._unavoidable = max(self._unavoidable, spent)
            first = min(one.created_at for one in self.under_lowered_limits)
            budget = self._loosest_limits(first - scaling.REQUEST_SECONDS).get("budget", spent)
        else:
            budget = max(world.plan.limits.get("budget", spent), self._unavoidable)
            for one, end in self._end_by.items():
                if one.is_controller:  # it stays until a listing confirms that the nodes are gone
                    listed = [o.listed_until for o in world.instances if o.renter.is_controller]
                    clear_at = max([world.faults_end_at if blocked else 0.0, *listed])
                    end = max(end, clear_at + (CONFIRM_SECONDS if blocked else 60))
                in_time = one.given_up or one.ended_at <= end
                require(in_time, f"{one.node} outlived a lowered max_time")
        require(spent <= budget, f"${spent:.3f} is past the budget of ${budget:.3f}")
        self.under_lowered_limits, self._end_by = [], {}

    def before_terminate(self, instance):
        excuses = (
            *_BLOCKING,
            "freeze",
            "simulated_preemption",
            "lower_budget",
            "lower_max_time",
            "broken_gpu",
        )
        if instance.preempted_at and instance.up and not any(self._world.seen[f] for f in excuses):
            nodes = self._world.acting.ledger.nodes(EXPERIMENT, "node")
            if any(n.id == instance.node and n.adopted and not n.gone_at for n in nodes):
                return  # it was released before a heartbeat in the bucket could tell of the notice
            working = [part for part in instance.agent.parts.values() if part.working]
            saving = any(part.group.phase != "hanging" for part in working)
            require(not saving, f"{instance.node} was terminated in its notice, before it saved")

    def before_launch(self, request):
        node, database = request.tags.node, self._world.acting.ledger.database
        row = database.execute("SELECT sent_at FROM nodes WHERE id = ?", [node]).fetchone()
        written = row and row[0] and not database.in_transaction
        require(written, f"{node} was requested before the ledger said so")

    def after_launch(self, instance):
        world, expiry = self._world, instance.request.tags.expires_at
        now, ledger = world.clock.now, world.acting.ledger
        requested_at = ledger.node(instance.node).requested_at
        if requested_at <= self._lowered_at:  # its request was on its way
            self.under_lowered_limits.append(instance)
        limits = self._loosest_limits(requested_at)
        if world.acting.is_controller or world.was_adopted:  # a change may not have reached it
            known = ledger.experiment(EXPERIMENT).settings["limits"]
            limits = {n: max(limit, known[n]) for n, limit in limits.items() if known[n]}
        if instance.is_controller:
            require(expiry <= now + controller.MAX_TTL, f"{instance.node} has no timely expiry")
            return
        require(expiry <= now + MAX_TTL, f"{instance.node} has no timely expiry")
        most = MOST_MACHINES * world.plan.sizes[-1]
        require(len(self._cloud.instances) <= most, "machines are rented without end")
        if "max_price" in limits:
            require(
                instance.offer.hourly <= limits["max_price"], f"{instance.node} is too expensive"
            )
        if "max_time" in limits:
            experiment = ledger.experiment(EXPERIMENT)
            end = experiment.resumed_at + limits["max_time"] - experiment.active_seconds
            require(expiry <= end + 1, f"{instance.node} outlives max_time")
        if "budget" in limits and instance.offer.traits.billed:
            # Another supervisor's last requests may be in no snapshot. The bill still counts them.
            # A machine that has been given work is in one, unless the bucket has failed.
            known = {node.id for node in ledger.history(EXPERIMENT).machines}
            if not world.seen["flaky bucket"]:
                known |= {one.node for one in world.instances if one.agent.desired}
            counted = [o for o in world.instances if o.renter is world.acting or o.node in known]
            worst = sum(map(self._at_worst, counted))
            require(worst <= limits["budget"], f"${worst:.3f} of {limits} could be spent unwatched")

    def _at_worst(self, instance):
        """Were the supervisor never to come back, and the price to rise as far as it can."""
        request, plan = instance.request, self._world.plan
        end = max(request.tags.expires_at, instance.created_at + plan.boot_seconds)
        end = min(end, instance.preempted_at or end, instance.agent.gone_at or end)
        return self._cost_until(instance, end + LATEST_END)

    def _cost_until(self, instance, end):
        ceiling = ZONES.get(instance.offer.zone, 0) * SPOT_MARGIN
        if instance.offer.cloud == "aws":
            ceiling = instance.request.price_cap
        return instance.cost(end, ceiling)

    def after_pass(self, host):
        world = self._world
        billing = [one for one in world.billing if one.alive and not one.given_up]
        if not billing or not (host is world.laptop or host is world.controller):
            return
        history = host.ledger.history(EXPERIMENT)
        nodes = {node.id: node for node in history.machines}
        for instance in billing:
            if not (node := nodes.get(instance.node)) and instance.renter is not host:
                continue  # only a snapshot or a listing can tell this ledger of it
            require(node and node.billing, f"{instance.node} bills, and the ledger says not")
            if node.state == NodeState.TERMINATING and not (instance.had_fault or instance.cut_off):
                cause, detail = node.end_reason, " ".join(node.detail)
                healthy = cause in _ON_PURPOSE and "did not stop" not in detail
                if cause == TerminationReason.EXPIRED and instance in self.under_lowered_limits:
                    # Its agent never got the new expiry, which the supervisor must then enforce.
                    healthy = node.expires_at <= world.clock.now
                require(healthy, f"{instance.node} was healthy, and was given up: {cause} {detail}")
        state, held = history.experiment.state, history.experiment.held_until
        if host.is_controller and all(one.is_controller for one in billing):
            return  # only the laptop shows a state
        require(state not in ENDED_STATES or held, f"it is {state} while a machine bills")

    def restoring(self, assignment, base):
        passed_over = (*assignment.damaged, assignment.suspect)
        corrupted = [
            number for trial, number in self._world.ever_corrupted if trial == assignment.trial
        ]
        require(set(assignment.damaged) <= set(corrupted), "an intact checkpoint counts as damaged")
        last = self._world.newest.get(assignment.trial)
        if last and assignment.restore == 0 and self.came_after_its_generation(last):
            return  # `--checkpoint none` holds until the ledger has seen a new checkpoint
        if last and last.number not in passed_over:
            require(base == last, f"commit {last.number} was lost")

    def came_after_its_generation(self, manifest):
        """Whether nodes that only looked lost committed it after the ledger had closed them."""
        generations = self._ledger.history(EXPERIMENT).generations
        ends = [g.ended_at for g in generations if g.number == manifest.generation and g.ended_at]
        return bool(self._world.seen["stale_generation"] and ends) and manifest.time > max(ends)

    def training(self, part, step):
        """A generation has begun to train after `step`."""
        world, trial, number = self._world, part.assignment.trial, part.assignment.generation
        if part.agent.instance.given_up:
            return
        version = self._ledger.experiment(EXPERIMENT).version
        is_current = part.agent.desired.job.code == version.code
        require(is_current, f"generation {number} runs code that has been replaced")
        since = self._restarts[trial][0] if trial in self._restarts else 0
        earlier = (g for (t, n), g in world.groups.items() if t == trial and since <= n < number)
        if step == 0 and any(group.had_work for group in earlier):
            world.seen["a trial started again from 0"] += 1
            self._restarts[trial] = number, world.clock.now

    def _check_restarts_were_reported(self, history):
        events = self._ledger.events(EXPERIMENT)
        for trial, (number, time) in self._restarts.items():
            said = [event.text for event in events if event.time >= time]
            said += [w for g in history.generations if g.key == (trial, number) for w in g.warnings]
            if self._world.plan.search:
                said = [text for text in said if f"trial {trial}." in text]
            reported = any(words in text for text in said for words in _FROM_ZERO)
            require(reported, f"trial {trial} started again from 0 without saying so")

    def inactive(self, experiment):
        world, state, reason = self._world, experiment.state, experiment.reason or ""
        left = [one.node for one in world.billing if one.alive and not one.given_up]
        require(not left, f"{state} with a machine left: {left}")
        history = self._ledger.history(EXPERIMENT)
        spent, limits = self._cloud.meter(), world.plan.limits
        self._check_limits_held(spent)
        if state == State.SUCCEEDED:
            self._succeeded(history)
            self._check_restarts_were_reported(history)
        elif state == State.FAILED:
            require(self._is_justified(reason, history), f"it failed for no good reason: {reason}")
            refused = any(words in reason for words in ("quota", "has refused", "controller VMs"))
            saved = any(g.reached is not None for g in history.generations)
            require(
                not (refused and saved), "a launch failure has failed a run that has a checkpoint"
            )
        elif "No checkpoint can be restored" in reason:
            require(
                world.ever_corrupted, "it found no checkpoint to restore, though all are intact"
            )
        elif "checkpoints are kept" in reason:
            require(
                self._is_justified(reason, history), f"it was paused for no good reason: {reason}"
            )
        elif "limits.budget" in reason:
            # What is left must be too little for a group to boot and train for a while.
            prices = [node.offer.hourly for node in history.nodes_on_its_cloud]
            hourly = max(prices, default=ON_DEMAND_PRICE)
            hourly = ON_DEMAND_PRICE if "deadline" in limits else hourly
            group = world.plan.sizes[0] * (hourly * SPOT_MARGIN + EXTRAS_PRICE)
            left = limits["budget"] - max(spent, history.cost(world.clock.now))
            for vm in history.controllers[-1:]:  # its time until its expiry was set aside
                left -= vm.hourly * max(0.0, vm.expires_at - vm.ended_at) / 3600
            if world.seen["unreachable_zone"]:  # what it may have rented or run there, unseen
                now = world.clock.now
                left -= sum(max_cost(node, now) - node.cost(now) for node in history.nodes)
                # A start that it delayed raises the minimum lifetime of the next nodes.
                start = estimates.shortest_restart_seconds(history)
                left -= group * MIN_TTL_IN_RESTARTS * max(0.0, start - USUAL_START_SECONDS) / 3600
            in_doubt = any(world.seen[f] for f in _UNOBSERVED)
            require(in_doubt or left < group / 3, f"it was paused with ${left:.2f} left")
        elif "limits.max_time" not in reason:
            require(state in world.user.asked_for, f"nobody asked for it to be {state}")

    def _succeeded(self, history):
        world = self._world
        for trial in history.trials:
            if trial.state == TrialState.SUCCEEDED:
                last = world.contents.last_commit(trial.number)
                whole = last and last.commit.step == world.plan.steps
                require(whole, f"trial {trial.number} succeeded without its last checkpoint")
                stored = {file.key for file in last.files} <= world.contents.objects.keys()
                require(stored, f"trial {trial.number} succeeded without its checkpoint's files")
            require(not trial.active, f"trial {trial.number} was left unfinished")
        if world.plan.promised:
            late = max(g.ended_at for g in history.generations) - START
            late -= world.plan.limits["deadline"]
            require(late <= 0, f"a feasible deadline was missed by {late:.0f} s")

    def _is_justified(self, reason, history):
        world = self._world
        if "quota" in reason:
            least = min(world.least_quota, world.cloud.quotas.get("east", math.inf))
            if least < max(world.most_nodes, world.plan.sizes[0]):
                return True
        if "has refused" in reason or ("quota" in reason and world.cloud.refused_at):
            since, times = history.experiment.resumed_at, world.cloud.refused_at
            has_run = any(g.began_at >= since for g in history.generations)
            return not has_run or times[-1] - times[0] > RETRY_SECONDS
        if "quota" in reason:
            return False
        if "A GPU failed" in reason:
            return world.seen["broken_gpu"] > gpu_faults.MAX_IN_A_ROW
        if "before they were ready" in reason:
            failed_boots = {
                n.requested_at
                for n in (history.controllers if "controller VMs" in reason else history.nodes)
                if n.end_reason == TerminationReason.NEVER_READY
                and n.requested_at >= history.experiment.resumed_at
            }
            return len(failed_boots) >= repeated_failures.FAILED_BOOTS
        spec = world.plan.spec()
        return max(world.crashes.values(), default=0) > spec.limits.max_restarts
