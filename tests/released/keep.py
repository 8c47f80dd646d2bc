"""Keep what this version offers and stores, for every later one to be tested against.

python -m tests.released.keep    # before a release; what is kept never changes afterwards
"""

import ast
import inspect
import re
import shutil
import sys
import tempfile
from dataclasses import is_dataclass
from pathlib import Path

import typer

import elastictrain
import provisioners
from elastictrain.api import client_types
from elastictrain.cli.main import COMMANDS, app, register
from elastictrain.spec import config, models, stores
from elastictrain.version import VERSION
from tests.e2e.user import User

HERE = Path(__file__).parent
SCRIPT = HERE.parent / "e2e" / "library_script.py"
BUCKET = "bucket"
ANSWERS = ("status", "cost", "metrics", "logs")
CALLBACK_MODULES = ("huggingface", "keras", "lightning")


def command_options():
    """Each command's options, by its name."""
    register(COMMANDS)
    commands = dict(typer.main.get_command(app).commands)
    commands |= {f"image {name}": one for name, one in commands.pop("image").commands.items()}
    return {name: options_of(one) for name, one in commands.items()}


def options_of(command):
    return {option for parameter in command.params for option in parameter.opts if option[0] == "-"}


def parameters(kind):
    """Those of a class's public methods: each by its name, and by its position if it has one."""
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if name.startswith("_") and (kind, name) != (elastictrain.Client, "__init__"):
            continue
        for position, one in list(enumerate(inspect.signature(method).parameters.values()))[1:]:
            if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
                yield f"{kind.__name__}.{name}({one.name}=)"
            if one.kind == one.POSITIONAL_OR_KEYWORD:
                yield f"{kind.__name__}.{name}({one.name} at {position})"


def variables():
    """The environment variables that both the manual and the source name."""

    def named_in(*patterns):
        files = (file for pattern in patterns for file in HERE.parents[1].glob(pattern))
        return {name for file in files for name in re.findall(r"ETRAIN_\w+", file.read_text())}

    return named_in("docs/*.md") & named_in("elastictrain/**/*.py", "provisioners/**/*.py")


def offered():
    """The names that a user's program can hold."""
    from elastictrain.train.run import Run
    from elastictrain.train.step import Step

    names = [f"etrain {option}" for option in options_of(typer.main.get_command(app))]
    for name, options in command_options().items():
        names += [f"etrain {name}", *(f"etrain {name} {option}" for option in options)]
    names += [f"exp.yaml {key}" for key in models.KEYS]
    names += [f"config.toml {c}.{key}" for c in provisioners.names() for key in config._keys(c)]
    names += [f"config.toml stores.NAME.{key}" for key in stores.Store.__annotations__]
    names += [f"${name}" for name in variables()]
    for kind in (Run, Step, elastictrain.Client, elastictrain.Experiment):
        names += parameters(kind)
    for kind in (Run, Step):
        members = {*vars(kind), *re.findall(r"self\.(\w+)", inspect.getsource(kind.__init__))}
        names += [f"{kind.__name__}.{name}" for name in members if not name.startswith("_")]
    names += [f"elastictrain.{name}" for name in (*elastictrain.__all__, *elastictrain._LAZY)]
    returned = filter(is_dataclass, vars(client_types).values())
    returned = {kind for kind in returned if kind.__module__ == client_types.__name__}
    for kind in returned | {getattr(elastictrain, name) for name in elastictrain._LAZY}:
        members = {*vars(kind), *vars(kind).get("__annotations__", ())}
        members |= set(re.findall(r"self\.(\w+): Final", inspect.getsource(kind)))
        names += [f"{kind.__name__}.{name}" for name in members if not name.startswith("_")]
    for module in CALLBACK_MODULES:  # read and not imported, since each loads its framework
        source = Path(elastictrain.__file__).with_name(f"{module}.py").read_text()
        (public,) = re.findall(r"^__all__ = (.*)", source, re.MULTILINE)
        names += [f"elastictrain.{module}.{name}" for name in ast.literal_eval(public)]
    return sorted(names)


def answers(etrain, identity):
    return {name: etrain(name, identity, "--json").stdout for name in ANSWERS}


def rewrite(folder, replacements):
    for path in (path for path in folder.rglob("*") if path.is_file()):
        if (data := path.read_bytes()).isascii():
            for old, new in replacements.items():
                data = data.replace(old.encode(), new.encode())
            path.write_bytes(data)


def places(folder):
    return {"@PYTHON@": sys.executable, "@FOLDER@": str(folder)}


def pause_an_experiment(etrain):
    """The library on two nodes, with uploaded data and a price, after one preemption."""
    (etrain.folder / "notes.txt").write_text("uploaded")
    (etrain.home.path / "config.toml").write_text("[local]\nprice_per_hour = 1.0\n")
    file = etrain.project(
        SCRIPT.read_text(),
        launcher="torchrun",
        python=sys.executable,
        storage=(etrain.folder / BUCKET).as_uri(),
        data={"notes.txt": "../notes.txt"},
        env={"RECORD": str(etrain.folder / "record")},
        params={"steps": 1000, "pace": 0.5},
        checkpoint={"every": "3 steps"},
        metric={"name": "score", "goal": "min"},
        limits={"budget": 5},
    )
    run = etrain.launch(file, nodes=2)
    first = run.training()
    etrain("preempt", run.id, "--node", 1, "--notice", "0s")
    run.training(after=first)
    etrain("pause", run.id)
    run.kill_supervisor()
    return run.id


def main():
    kept = HERE / VERSION
    kept.mkdir()
    with tempfile.TemporaryDirectory(prefix="etrain-") as folder:
        etrain = User(Path(folder))
        try:
            identity = pause_an_experiment(etrain)
            for name, text in answers(etrain, identity).items():
                (kept / f"{name}.json").write_text(text)
            etrain("fetch", identity, "fetched")
        finally:
            etrain.close()
        shutil.copy(etrain.folder / "fetched/checkpoint.pt", kept)
        shutil.copytree(etrain.folder / BUCKET, kept / BUCKET)
        database = etrain.ledger.database
        (number,) = database.execute("PRAGMA user_version").fetchone()
        dump = [*database.iterdump(), f"PRAGMA user_version = {number};\n"]
        (kept / "ledger.sql").write_text("\n".join(dump))
    (kept / "offered.txt").write_text("".join(f"{name}\n" for name in offered()))
    rewrite(kept, {path: mark for mark, path in places(etrain.folder).items()})
    rewrite(kept, {sys.prefix: "venv"})  # in a traceback
    print(f"Commit {kept}")


if __name__ == "__main__":
    main()
