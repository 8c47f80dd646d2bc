"""Write a `Spec` as an exp.yaml that loads to the same settings."""

import math
from contextlib import suppress
from typing import Any, ClassVar

import yaml

from elastictrain.common.errors import BadInput
from elastictrain.spec import command, param
from elastictrain.spec.document import Node
from elastictrain.spec.models import SETTINGS, Spec


def to_yaml(spec: Spec, workdir: str | None = None) -> str:
    """Return the YAML, without defaults. `workdir` replaces the spec's, which is a local path."""
    top = to_keys(spec) | {"workdir": workdir}
    return dump({name: value for name, value in top.items() if value or value is False})


def to_keys(spec: Spec, with_defaults: bool = False) -> dict[str, Any]:
    """Return the keys of exp.yaml, with their values as they would be written."""
    top: dict[str, Any] = {}
    for setting in SETTINGS:
        has_section = not setting.section or getattr(spec, setting.section)
        always = has_section and (with_defaults or setting.path == "search.method")
        value = setting.value(spec)
        if value != setting.info.default or (always and value not in (None, ())):
            section = top.setdefault(setting.section, {}) if setting.section else top
            section[setting.name] = setting.key.write(value)
    return top | {
        "run": spec.run[0] if spec.launcher == "shell" else command.join(spec.run),
        "workdir": None,
        "params": {n: param.write(v, spec.param_texts.get(n)) for n, v in spec.params.items()},
    }


def dump(keys: dict[str, Any]) -> str:
    """Return keys of exp.yaml as YAML, with quotes only where they are needed."""
    return yaml.dump(keys, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


class _Dumper(yaml.SafeDumper):
    # This package's parser decides what needs quotes, not the rules of YAML 1.1.
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, dict):
            pairs = [(self.represent_data(k), self.represent_data(v)) for k, v in data.items()]
            return yaml.MappingNode(self.DEFAULT_MAPPING_TAG, pairs)
        if isinstance(data, list | tuple):
            items = [self.represent_data(item) for item in data]
            inline = all(isinstance(item, yaml.ScalarNode) and item.value for item in items)
            return yaml.SequenceNode(self.DEFAULT_SEQUENCE_TAG, items, flow_style=inline)
        if isinstance(data, str):
            return yaml.ScalarNode(self.DEFAULT_SCALAR_TAG, data, style=_style(data))
        unquoted = data.value if isinstance(data, Node) else param.to_json(data)
        return yaml.ScalarNode(self.DEFAULT_SCALAR_TAG, unquoted)


def _style(text: str) -> str | None:
    if not text.isprintable():
        return "|" if text.replace("\n", "").isprintable() else '"'
    with suppress(BadInput):
        if text != "<<" and param.value(Node(text)) == text:
            return None
    return '"'
