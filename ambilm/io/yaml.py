"""YAML 1.2, within limits, and without losing what was typed."""

import io
import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from ambilm.errors import UserError

MOST_CHARACTERS = 250_000
_MOST_LEVELS = 32
_MOST_VALUES, _MOST_WRITTEN_OUT = 100_000, 10_000_000
"""The most values, and the most characters in them, once each alias is replaced by what it stands for."""
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _TAG + kind for kind in ("null", "bool", "int", "float", "str", "timestamp", "seq", "map", "merge")
}
_HALF_A_CHARACTER = re.compile("[\ud800-\udc7f\udd00-\udfff]")
"""Lone surrogates, but for those that stand for the raw bytes of a file's name."""


class Spelled:
    """A number that remembers how it was typed, such as `1.10` or `007`, for a key that wants text."""

    text: str

    def __str__(self) -> str:
        return self.text


class _SpelledInt(Spelled, int):
    pass


class _SpelledFloat(Spelled, float):
    pass


def _check_document(root: Node) -> None:
    """Refuse what no setting can hold. A few aliases can stand for billions of values, or for themselves."""
    waiting = [(root, 1)]
    values = characters = 0
    while waiting:
        node, level = waiting.pop()
        values += 1
        if level > _MOST_LEVELS:
            raise ValueError(f"it is nested more than {_MOST_LEVELS} levels deep, or holds itself")
        if values + len(waiting) > _MOST_VALUES:
            raise ValueError(f"with its aliases written out, it has more than {_MOST_VALUES:,} values")
        if characters > _MOST_WRITTEN_OUT:
            raise ValueError(f"with its aliases written out, it has over {_MOST_WRITTEN_OUT:,} characters")
        if node.tag not in _PLAIN_TAGS:
            raise _mistake(node, f"no setting takes a value of the kind {str(node.tag).replace(_TAG, '!!')}")
        if isinstance(node, ScalarNode):
            characters += len(node.value)
            if _HALF_A_CHARACTER.search(node.value):
                raise _mistake(node, "an escape stands for half of a character. Type the character itself")
        elif isinstance(node, MappingNode):
            for key, value in node.value:
                _make_name(key)
                waiting += [(key, level + 1), (value, level + 1)]
        else:
            waiting += [(entry, level + 1) for entry in node.value]


def _make_name(key: Node) -> None:
    """Have a mapping's key read as text, even if it is `1.10` or `null`."""
    if not isinstance(key, ScalarNode):
        raise _mistake(key, "a key must be a name, and not a list or a mapping")
    if key.tag != f"{_TAG}merge":
        key.tag = f"{_TAG}str"


def _mistake(node: Node, problem: str) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class _Constructor(SafeConstructor):
    def construct_document(self, node: Node) -> Any:
        _check_document(node)
        return super().construct_document(node)

    def _number(self, node: ScalarNode) -> object:
        whole = node.tag == f"{_TAG}int"
        value = self.construct_yaml_int(node) if whole else self.construct_yaml_float(node)
        if str(value) == node.value:
            return value
        spelled = _SpelledInt(value) if whole else _SpelledFloat(value)
        spelled.text = node.value
        return spelled


class _Representer(SafeRepresenter):
    def _text(self, text: str) -> ScalarNode:
        """ruamel would write Unicode's own line breaks bare, and then read them back as spaces."""
        has_break = re.search("[\x85\u2028\u2029]", text)
        return self.represent_scalar(f"{_TAG}str", text, style='"' if has_break else None)

    def _spelled(self, number: Spelled) -> ScalarNode:
        return self.represent_scalar(_TAG + ("int" if isinstance(number, int) else "float"), number.text)


_Constructor.add_constructor(f"{_TAG}int", _Constructor._number)
_Constructor.add_constructor(f"{_TAG}float", _Constructor._number)
_Constructor.add_constructor(f"{_TAG}timestamp", SafeConstructor.construct_scalar)  # no key wants a date
_Representer.add_representer(str, _Representer._text)
_Representer.add_representer(_SpelledInt, _Representer._spelled)
_Representer.add_representer(_SpelledFloat, _Representer._spelled)


def parse_yaml(text: str, source: str) -> Any:
    """`1e-4` is a number, `12:00:00`, `2026-01-31` and `no` are text, and a repeated key is an error."""
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"{source} is too long to be settings: the limit is {MOST_CHARACTERS:,} characters.")
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    try:
        return reader.load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"Bad YAML in {source}{line}: {error.problem}.") from None
    except Exception as error:  # an explicit tag, as in `!!bool maybe`, can raise almost anything
        raise UserError(f"Bad YAML in {source}: {str(error) or type(error).__name__}.") from None


def dump_yaml(values: Mapping[str, Any]) -> str:
    """Block-style YAML with the keys in their given order."""
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.Representer, writer.default_flow_style = _Representer, False
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(dict(values), text)
    return text.getvalue()
