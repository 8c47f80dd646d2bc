"""Find the options that a script takes, in the ways that Python scripts declare them."""

import ast
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from elastictrain.common.errors import BadInput
from elastictrain.project.files import Project
from elastictrain.project.source import Call, Module, Source, dotted
from elastictrain.spec import document

MAX_CONFIGS = 50  # Hydra's files that are read

_DATACLASS_PARSERS = "HfArgumentParser|TrlParser|tyro.cli|(simple_parsing|draccus|pyrallis).\\w+"
_SETTINGS_CLASS = re.compile(r"(Arg(ument)?s|Config|Options|Params|Settings)$")


@dataclass(frozen=True)
class Option:
    name: str  # as the script reads it: `output_dir`, or with Hydra `trainer.max_epochs`
    flag: str  # `--output-dir`; with `=` at its end if the value is joined; empty if positional
    default: ast.expr | None = None
    required: bool = False
    is_switch: bool = False  # takes no value
    help: str = ""

    @property
    def value(self) -> object:
        """The default, if it is a literal."""
        return self.default.value if isinstance(self.default, ast.Constant) else None

    @property
    def label(self) -> str:
        return self.flag.rstrip("=") or self.name.upper()

    def words(self, value: str) -> list[str]:
        if self.flag.endswith("="):
            return [self.flag + value]
        return [self.flag] if self.is_switch else [*filter(None, [self.flag]), value]


def find(project: Project, source: Source) -> dict[str, Option]:
    """Return the options by name: the script's own, or else those of the first module with any."""
    if hydra := source.calls("hydra.main"):
        return {option.name: option for option in _hydra(project, hydra[0])}
    found = next(filter(None, (_of_module(source, module) for module in source.modules)), [])
    if source.calls(_DATACLASS_PARSERS):
        found += _dataclass_fields(source.script)
    if source.calls("HfArgumentParser|TrlParser"):  # those of TrainingArguments
        found += [Option(name, f"--{name}") for name in ("output_dir", "resume_from_checkpoint")]
    return {option.name: option for option in reversed(found)}


def given_in(options: dict[str, Option], words: Sequence[str]) -> dict[str, Option]:
    """Return the options that a command line sets, each with that value as its default."""
    given = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        label, equals, value = word.partition("=")
        for option in options.values():
            if option.flag and option.label == label:
                default = ast.Constant(value if equals else following)
                given[option.name] = replace(option, default=default, required=False)
    return given


def _of_module(source: Source, module: Module) -> list[Option]:
    found = list(_declared(module)) or list(_parameters(source, module))
    return found or list(_globals(module) if module is source.script else ())


def _declared(module: Module) -> Iterator[Option]:
    """Read argparse, click and absl."""
    for call in module.calls:
        names = [a.value for a in call.node.args if isinstance(a, ast.Constant)]
        flags = [name for name in names if isinstance(name, str) and name.isprintable()]
        if flags and re.search(r"\.DEFINE_\w+$", call.name):
            yield Option(flags[0], f"--{flags[0]}=", call.argument("default", position=1))
        elif flags and re.search(r"\.add_argument$|^click\.(option|argument)$", call.name):
            flag = max(flags, key=lambda one: (one.startswith("--"), one.startswith("-")))
            flag, has_opposite, _ = flag.partition("/")  # click's --resume/--no-resume
            is_positional, default = not flag.startswith("-"), call.argument("default")
            action = str(call.constant("action") or dotted(call.argument("action") or call.node))
            is_text = dotted(call.argument("type") or call.node) in ("str", "Path", "pathlib.Path")
            if (is_text or call.constant("nargs") == "?") and call.constant("default") is False:
                default = None  # it takes a path, and is no bool
            is_switch = re.search("store_|Boolean", action) or call.constant("is_flag")
            may_be_absent = call.constant("nargs") in ("?", "*", "...") or default is not None
            yield Option(
                name=str(call.constant("dest") or flag.lstrip("-").replace("-", "_")),
                flag="" if is_positional else flag,
                default=default,
                required=bool(call.constant("required")) or (is_positional and not may_be_absent),
                is_switch=bool(is_switch or has_opposite),
                help=str(call.constant("help") or ""),
            )


def _dataclass_fields(module: Module) -> Iterator[Option]:
    for owner in module.nodes:
        if not (isinstance(owner, ast.ClassDef) and _SETTINGS_CLASS.search(owner.name)):
            continue
        for node in owner.body:
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                name, default = node.target.id, node.value
                if isinstance(default, ast.Call) and dotted(default.func).endswith("field"):
                    default = Call(module, default).argument("default", "default_factory")
                is_switch = dotted(node.annotation) == "bool"
                yield Option(name, f"--{name}", default, default is None, is_switch)


def _parameters(source: Source, module: Module) -> Iterator[Option]:
    """Read the function that is given to Fire or Typer."""
    for call in source.calls("Fire|typer.run"):
        function = dotted(call.argument(position=0) or call.node)
        for node in module.nodes if call.module is module else ():
            if isinstance(node, ast.FunctionDef) and node.name == function:
                for name, default in defaults(node).items():
                    option = Option(name, f"--{name}=", default, default is None)
                    if call.name == "typer.run":
                        flag = f"--{name.replace('_', '-')}" if default else ""
                        option = replace(option, flag=flag, is_switch=option.value is False)
                    yield option


def defaults(function: ast.FunctionDef) -> dict[str, ast.expr | None]:
    """Return a function's parameters in order, without `self`, each with its default."""
    given = function.args
    values = [*[None] * (len(given.args) - len(given.defaults)), *given.defaults]
    pairs = zip(given.args + given.kwonlyargs, values + given.kw_defaults, strict=False)
    return {one.arg: default for one, default in pairs if one.arg != "self"}


def _globals(script: Module) -> Iterator[Option]:
    """Read a script that lets `--name=value` replace its global variables."""
    lines = {call.name: call.node.lineno for call in reversed(script.calls)}
    for node in script.tree.body if "globals" in lines else ():
        if isinstance(node, ast.Assign) and node.lineno < lines.get("exec", 0):
            yield Option(name := dotted(node.targets[0]), f"--{name}=", node.value)


def _hydra(project: Project, main: Call) -> Iterator[Option]:
    """Compose the primary config with its defaults lists. A later value wins."""
    path = main.constant("config_path", position=0) or ""
    folder = posixpath.join(posixpath.dirname(main.module.name), str(path))
    waiting = [("", str(main.constant("config_name", position=1)))]  # each group, and the choice
    own: dict[str, list[Option]] = {}  # by file
    while waiting and len(own) < MAX_CONFIGS:
        group, choice = waiting.pop()
        file = posixpath.join(folder, group, choice.removesuffix(".yaml") + ".yaml")
        if file in own:
            continue
        own[file] = []
        with suppress(BadInput):
            text = project.text(posixpath.normpath(file))
            keys = dict(document.parse(text, file, project.root).entries)
            for item in keys.pop("defaults").items if "defaults" in keys else ():
                if isinstance(item.value, str):
                    waiting.append((group, item.value))
                for key, chosen in item.entries.items():
                    if key.isidentifier() and not chosen.is_null:
                        waiting.append((posixpath.join(group, key), str(chosen.value)))
            prefix = "" if "@package _global_" in text else group.replace("/", ".")
            own[file] += _flattened(prefix, keys)
    # A file overrides those that its defaults list names.
    yield from (option for options in reversed(own.values()) for option in options)


def _flattened(prefix: str, keys: dict[str, document.Node]) -> Iterator[Option]:
    for key, node in keys.items():
        name = f"{prefix}.{key}".removeprefix(".")
        if isinstance(node.value, dict):
            yield from _flattened(name, node.value)
        elif isinstance(node.value, str) and re.fullmatch(r"[\w.-]+", name):
            words = {"true": True, "false": False, "???": None}
            value = None if node.is_null else words.get(node.value.lower(), node.value)
            yield Option(name, f"{name}=", ast.Constant(value), required=node.value == "???")
