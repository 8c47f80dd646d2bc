"""Which keys differ between two specs, and what a change of each requires."""

import re
from pathlib import Path

import pytest

from elastictrain.spec import Change, amend, changed_keys
from elastictrain.spec.models import SETTINGS

BEFORE = "run: train.py\nparams: {lr: 1e-3}\ncheckpoint: {every: 10m}\nresources: {gpus: 1}"


@pytest.mark.parametrize(
    ("overrides", "changed"),
    [
        (["resources.gpus=1", "checkpoint.every=600s"], {}),
        (["limits.stall=off"], {"limits.stall": Change.LIVE}),
        (["resources.nodes=2..4"], {"resources.nodes": Change.LIVE}),
        (["resources.disk=1TB"], {"resources.disk": Change.NODES}),
        (
            ["resources.instance_type=g6.xlarge"],
            {"resources.gpus": Change.NODES, "resources.instance_type": Change.NODES},
        ),
        (["checkpoint.every=5 steps"], {"checkpoint.every": Change.RESTART}),
        (["params.lr=0.001"], {"params": Change.RESTART}),
        (["env.A=1", "secrets=B"], {"env": Change.ENVIRONMENT, "secrets": Change.ENVIRONMENT}),
        (["setup=make", "data.a=s3://abc"], {"setup": Change.SETUP, "data": Change.SETUP}),
        (["checkpoint.from=abc"], {"checkpoint.from": Change.NEVER}),
        (
            ["metric={name: loss, goal: min}"],
            {"metric.name": Change.NEVER, "metric.goal": Change.NEVER},
        ),
        (
            ["search={trials: 2, space: {a: [1]}}"],
            {"search.trials": Change.RESTART, "search.space": Change.NEVER},
        ),
    ],
)
def test_changed_keys_are_named_as_in_the_file(read, overrides, changed):
    before = read(BEFORE)
    after = amend(before, overrides)
    assert changed_keys(before, after) == changed_keys(after, before) == changed


@pytest.mark.parametrize(
    ("when", "change"),
    [
        ("At any time", Change.LIVE),
        ("Never|Only in .a move", Change.NEVER),
        ("While .*, with `--update`", Change.SETUP),
    ],
)
def test_the_manual_says_what_may_change(when, change):
    manual = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    cells = re.findall(rf"^\| (.*) \| (?:{when})", manual, re.M)
    named = set(re.findall(r"`(.+?)`", " ".join(cells)))
    documented = {setting.path for setting in SETTINGS if {setting.path, setting.section} & named}
    assert documented == {setting.path for setting in SETTINGS if setting.key.change is change}
