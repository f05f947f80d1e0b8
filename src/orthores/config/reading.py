"""YAML as people save it, read as they meant it or refused with the file and key."""

import hashlib
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from orthores.errors import InputError

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000  # after aliases are expanded
MAX_DEPTH = 40

_PACKAGE = Path(__file__).resolve().parents[1]
_MERGE_TAG = "tag:yaml.org,2002:merge"
_CHECKSUM_LINE = "# checksum: "
# Web pages and word processors leave these. They look like a space or like nothing.
_UNSEEN = "[\u00a0\u00ad\u2000-\u200f\u202f\u205f\u2060\u3000\ufeff]"
# Within words they may be meant, as in a title or a file's name.
_UNSEEN_AS_SYNTAX = rf"(^-?|:){_UNSEEN}|{_UNSEEN}(#|$)|^[\d.]+{_UNSEEN}\d+$"


class FlagText(str):
    """A flag's value as it was typed. Only its option's type tells whether `5` is a number."""


class _Loader(yaml.SafeLoader):
    """YAML 1.2 numbers: `1e-3` is a float, `010` is ten, and dates and `1:30` stay text."""


_Loader.yaml_implicit_resolvers = {
    first: [r for r in resolvers if not r[0].endswith((":int", ":float", ":timestamp", ":value"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _tag, _pattern, _first in (
    ("int", r"[-+]?\d[\d_]*", "-+0123456789"),
    ("float", r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", "-+0123456789."),
    ("float", r"(?i:[-+]?\.inf|\.nan)", "-+."),
    ("null", r"None", "N"),
):
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), list(_first)
    )
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


def shipped_configs() -> Path:
    """The `configs` folder: inside an installed package, or at the top of a checkout."""
    packaged = _PACKAGE / "configs"
    return packaged if packaged.is_dir() else _PACKAGE.parents[1] / "configs"


def find_config(name: str | Path, beside: Path | None = None) -> Path:
    """A file next to `beside` or under the working folder, or else the shipped one of that path."""
    path = Path(name).expanduser()
    candidates = [beside.parent / path, path] if beside else [path]
    if path.parts[:1] == ("configs",):
        candidates.append(shipped_configs().parent / path)
    for candidate in candidates:
        if candidate.exists() and not candidate.is_dir():
            return candidate
    cause = "is a folder, not a config file" if candidates[0].is_dir() else "no such config file"
    raise InputError(f"{beside}: {name}: {cause}" if beside else f"{name}: {cause}")


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML file."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit for a config, {MAX_BYTES // 1024} KiB")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise InputError(f"{path}: line {line}: not UTF-8 or UTF-16; save it as UTF-8") from error
    content = parse_yaml(text, str(path))
    if content is None:
        raise InputError(f"{path}: holds no settings")
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected `key: value` lines, not a {type(content).__name__}")
    recorded = re.match(f"{_CHECKSUM_LINE}(\\w+)", text)
    # A copy elsewhere is its owner's to edit.
    if recorded and path.with_name("result.json").exists() and recorded[1] != _checksum(content):
        warnings.warn(
            f"{path} has been edited or damaged, so it no longer describes the run beside it; "
            "delete its first line if that is meant",
            stacklevel=2,
        )
    return content


def stored_yaml(config: Mapping[str, Any]) -> str:
    """The text of a run's config.yaml, with a checksum of its values in a comment."""
    text = yaml.safe_dump(config, sort_keys=False)
    try:
        return f"{_CHECKSUM_LINE}{_checksum(parse_yaml(text, 'config.yaml'))}\n{text}"
    except InputError:  # too large to be read back, which must not stop the run
        return text


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content, default=repr).encode()).hexdigest()[:16]


def unseen_character(text: str) -> str:
    """Names the first character that only looks like a space or like nothing; or is empty."""
    if not (found := re.search(_UNSEEN, text)):
        return ""
    name = unicodedata.name(found[0]).lower()
    return f"an invisible {name} (U+{ord(found[0]):04X}); retype it as a plain space or delete it"


def parse_yaml(text: str, source: str) -> Any:
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is None or (isinstance(node, yaml.ScalarNode) and not node.value):
            return None
        if re.search(_UNSEEN, text):
            _refuse_unseen(text, source)
        _check_node(node, source, (), [MAX_VALUES])
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if "escape" in cause:
            cause += "; put a Windows path in single quotes"
        for number, written in enumerate(text.splitlines(), 1):
            if unseen := unseen_character(written.partition("#")[0]):
                cause += f"; line {number} has {unseen}"
                break
        raise InputError(f"{source}: {line}not valid YAML: {cause}") from error
    except RecursionError as error:
        raise InputError(f"{source}: nested deeper than the limit of {MAX_DEPTH}") from error
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from error


def _check_node(node: yaml.Node, source: str, keys: tuple[str, ...], budget: list[int]) -> None:
    """Walk the document as it would expand, before anything is built from it."""
    budget[0] -= 1
    if budget[0] < 0:
        raise InputError(f"{source}: more than the limit of {MAX_VALUES:,} values, with aliases")
    if len(keys) > MAX_DEPTH:
        raise InputError(f"{source}: nested deeper than the limit of {MAX_DEPTH}")
    where = f"{source}: line {node.start_mark.line + 1}: {'.'.join(keys)}" if keys else source
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            line = f"{source}: line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{line}: a key must be a plain name")
            if key.value in seen:
                raise InputError(f"{line}: {'.'.join((*keys, key.value))} is given twice")
            seen.add(key.value)
            if key.tag != _MERGE_TAG:
                key.tag = "tag:yaml.org,2002:str"  # so that keys such as `on` and `01` stay names
            _check_node(value, source, (*keys, key.value), budget)
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            _check_node(item, source, (*keys, str(index)), budget)
    elif node.tag.endswith(":null") and not node.value:
        raise InputError(f"{where} has no value; write null if you mean none")
    elif node.tag.endswith(":float") and not math.isfinite(_Loader("").construct_yaml_float(node)):  # type: ignore[arg-type]
        raise InputError(f"{where} is {node.value}, not a finite number")
    elif node.tag.endswith((":binary", ":timestamp")):
        raise InputError(f"{where} must be text, a number, true, false or null")


def _refuse_unseen(text: str, source: str) -> None:
    for token in yaml.scan(text, _Loader):
        if not (isinstance(token, yaml.ScalarToken) and token.plain):
            continue
        if re.search(_UNSEEN_AS_SYNTAX, token.value):
            assert token.start_mark  # the scanner marks every token
            line = token.start_mark.line + 1
            raise InputError(f"{source}: line {line} has {unseen_character(token.value)}")
