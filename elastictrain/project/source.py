"""Parse a training script and the project's modules that it imports."""

import ast
import posixpath
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from elastictrain.project.files import Project

MAX_MODULES = 40
# Their own repositories hold training scripts too. The script tells how it uses them; their
# source would suggest every feature that they support.
_FRAMEWORKS = {"accelerate", "deepspeed", "diffusers", "elastictrain", "keras", "lightning"}
_FRAMEWORKS |= {"peft", "pytorch_lightning", "timm", "transformers", "trl"}


class Module:
    """One parsed file. With a `problem`, it could not be parsed and is empty."""

    def __init__(self, name: str, source: bytes, *, is_imported: bool = False) -> None:
        self.name, self.problem = name, ""
        try:
            with warnings.catch_warnings(action="ignore"):  # about the script's invalid escapes
                self.tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            self.tree, self.problem = ast.Module([], []), getattr(error, "msg", "too complex")
            if b"\0" in source:
                self.problem = "it is not UTF-8 text"
            elif line := getattr(error, "lineno", None):
                self.problem = f"line {line}: {self.problem}"
        for node in self.tree.body if is_imported else ():
            match node:
                case ast.If(ast.Compare(ops=[ast.Eq()]) as test) if "__main__" in strings(test):
                    node.body = []  # an import does not run it
        self.nodes = list(ast.walk(self.tree))
        self._parents = {c: node for node in self.nodes for c in ast.iter_child_nodes(node)}
        calls = (Call(self, node) for node in self.nodes if isinstance(node, ast.Call))
        self.calls = sorted(calls, key=lambda call: call.node.lineno)

    def above(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that enclose `node`, the innermost first."""
        while node in self._parents:
            yield (node := self._parents[node])

    def is_conditional(self, node: ast.AST) -> bool:
        """Whether `node` is under a `try`, or under an `if` other than that for `__main__`."""
        return any(
            isinstance(outer, ast.Try)
            or (isinstance(outer, ast.If) and "__main__" not in strings(outer.test))
            for outer in self.above(node)
        )

    def imports(self) -> Iterator[tuple[ast.AST, str]]:
        """Yield each dotted name that may be a module. A relative one starts with its dots."""
        for node in self.nodes:
            if isinstance(node, ast.Import):
                yield from ((node, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = "." * node.level + (f"{node.module}." if node.module else "")
                yield from ((node, base + alias.name) for alias in node.names)


@dataclass(frozen=True)
class Call:
    module: Module
    node: ast.Call

    @cached_property
    def name(self) -> str:
        return dotted(self.node.func)

    @property
    def place(self) -> str:
        return f"{self.module.name}:{self.node.lineno}"

    def argument(self, *keywords: str, position: int | None = None) -> ast.expr | None:
        by_name = [given.value for given in self.node.keywords if given.arg in keywords]
        by_place = [] if position is None else self.node.args[position : position + 1]
        return next(iter(by_name + by_place), None)

    def constant(self, *keywords: str, position: int | None = None) -> object:
        """Return an argument's value if it is a literal, and otherwise None."""
        given = self.argument(*keywords, position=position)
        return given.value if isinstance(given, ast.Constant) else None


class Source:
    """A script, first in `modules`, and then the project's modules that it imports."""

    def __init__(self, project: Project, script: str) -> None:
        self.script = Module(script, project.read(script))
        self.modules = [self.script]
        self.imports: set[str] = set()  # dotted names
        self.needed: set[str] = set()  # packages from outside that are imported in any case
        self.roots: set[str] = set()  # folders, other than the script's, that it imports from
        roots, code = (posixpath.dirname(script), "", "src"), set(project.code)
        optional: set[Module] = set()
        for module in self.modules:  # which grows
            for node, name in module.imports():
                self.imports.add(name)
                is_late = module is not self.script and node not in module.tree.body
                is_optional = module in optional or is_late or module.is_conditional(node)
                root, file = _locate(name, module.name, roots, code)
                package = _package(name)
                if not file and package and not is_optional:
                    self.needed |= {package} - sys.stdlib_module_names
                if file and root != roots[0]:
                    self.roots.add(root or ".")
                is_new = file and all(file != known.name for known in self.modules)
                if is_new and package not in _FRAMEWORKS and len(self.modules) < MAX_MODULES:
                    self.modules.append(Module(file, project.read(file), is_imported=True))
                    optional.update(self.modules[-1:] * is_optional)

    def uses(self, *packages: str) -> bool:
        return any(f"{name}.".startswith(f"{one}.") for name in self.imports for one in packages)

    def calls(self, name: str) -> list[Call]:
        """Return the calls whose dotted name ends with a match of the regex `name`."""
        regex = re.compile(rf"(^|\.)({name})$")
        return [call for one in self.modules for call in one.calls if regex.search(call.name)]

    @cached_property
    def strings(self) -> set[str]:
        return {text for module in self.modules for text in strings(module.tree)}


def dotted(node: ast.AST) -> str:
    """Return `a.b.c` for that expression. What is no name is left out: `f().c` gives `.c`."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id if isinstance(node, ast.Name) else "", *reversed(parts)])


def strings(tree: ast.AST) -> list[str]:
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def _package(name: str) -> str:
    """Return the package that importing `name` needs. torch does not install TensorBoard."""
    return name.replace("torch.utils.tensorboard", "tensorboard").partition(".")[0]


def _locate(name: str, importer: str, roots: tuple[str, ...], code: set[str]) -> tuple[str, str]:
    """Return the root and the file of an imported name, or "" for a file that is not in `code`."""
    parts = name.lstrip(".").split(".")
    level = len(name) - len(name.lstrip("."))
    for root in roots[:1] if level else roots:
        folder = posixpath.join(importer, *[".."] * level) if level else root
        for count in range(len(parts), 0, -1):
            path = posixpath.normpath(posixpath.join(folder, *parts[:count]))
            for file in (f"{path}.py", f"{path}/__init__.py"):
                if file in code:
                    return root, file
    return "", ""
