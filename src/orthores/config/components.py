"""Whatever a researcher varies is a class, and its constructor is its config.

`from_plain` is the one way from the plain data of a file or a flag to a typed value, and
`to_plain` is the way back.
"""

import copy
import dataclasses
import difflib
import enum
import importlib
import inspect
import json
import math
import operator
import re
import sys
from abc import ABC
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial, reduce
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Generic, Literal, TypeVar, Union, get_args, get_origin

from orthores.compat import resolved_parameters, text_reader
from orthores.config.reading import FlagText, parse_yaml
from orthores.errors import InputError, choose_from

_Built = TypeVar("_Built", covariant=True)
_Base = TypeVar("_Base")
_EMPTY = inspect.Parameter.empty
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
_CONTAINERS = list, tuple, dict, Sequence, Mapping
_SCALARS = {float: "a number", int: "a whole number", bool: "true or false", str: "text"}


@dataclasses.dataclass(frozen=True)
class Option:
    """A constructor's argument. A required one has the default None."""

    type: Any
    default: Any
    required: bool
    help: str

    @property
    def nullable(self) -> bool:
        return self.type is Any or NoneType in get_args(self.type)


@dataclasses.dataclass(frozen=True)
class Component(Generic[_Built]):
    """A class with its options, checked but not yet built.

    Attributes:
        name: What a config calls the class.
        options: Every option as plain data, also those that are at their defaults.
        defaults: The default of each option, as plain data.
        base: The kind of class that an option without an annotation may name, as in `from_plain`.
    """

    name: str
    constructor: Callable[..., _Built]
    options: dict[str, Any]
    defaults: dict[str, Any]
    base: type | None = None

    def build(self, where: str = "", **supplied: Any) -> _Built:
        return construct(self.constructor, self.options | supplied, where, self.base)


def with_defaults(
    name: str,
    constructor: Callable[..., _Base],
    known: Mapping[str, Option],
    values: Mapping[str, Any],
    base: type | None = None,
) -> Component[_Base]:
    """`values` are what `checked_arguments` made of the `known` options."""
    defaults = {key: option.default for key, option in known.items() if is_plain(option.default)}
    return Component(name, constructor, to_plain(defaults | {**values}), to_plain(defaults), base)


# Finding a class.


def import_object(path: str, key: str) -> Any:
    """What `module.name` or `module:name` stands for. Errors name the option `key`."""
    program = re.match(r"(\w+\.)*__main__\b", path)
    if program and program[0] not in sys.modules:  # importing a package's would start it
        raise InputError(f"{key}: {path!r} is inside a program, not an importable module", key=key)
    try:
        return _resolve(path.replace(":", "."))
    except (ImportError, AttributeError, TypeError, ValueError, SyntaxError) as error:
        raise InputError(
            f"{key}: cannot import {path} ({error}); give it as module.name, with its file in the "
            "working folder or on PYTHONPATH",
            key=key,
        ) from error


def _resolve(path: str) -> Any:
    """`pkgutil.resolve_name` would hide why a submodule fails to import."""
    owner, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(owner), name)
    except ModuleNotFoundError as error:
        if "is not a package" not in str(error):
            raise
        return getattr(_resolve(owner), name)  # inside a class


def find_class(
    name: object, base: type[_Base], shipped: Mapping[str, type[_Base]], key: str
) -> type[_Base]:
    """A shipped class by its name, or a subclass of `base` by its import path."""
    if isinstance(name, str) and name in shipped:
        return shipped[name]
    if not re.fullmatch(r"\w+([.:][\w<>]+)+", str(name)):
        kind = key.removesuffix(".name").rpartition(".")[2]
        raise InputError(f"{key}: unknown {kind} {name!r}; {choose_from(name, shipped)}", key=key)
    try:
        found = import_object(str(name), key)
    except InputError as error:
        # A class from inside a function, or from `exec`, exists although it cannot be imported.
        defined = [cls for cls in _subclasses(base) if name == full_path(cls)]
        if not defined or isinstance(error.__cause__, SyntaxError):
            raise
        found = defined[-1]
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{key}: {name} is not a subclass of {base.__name__}", key=key)
    return found


def full_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _shortest_path(cls: type) -> str:
    """Such as `torch.optim.AdamW`, which outlasts a library's moving its files."""
    parts = cls.__module__.split(".")
    for length in range(1, len(parts)):
        package = ".".join(parts[:length])
        if getattr(sys.modules.get(package), "__dict__", {}).get(cls.__name__) is cls:
            return f"{package}.{cls.__name__}"
    return full_path(cls)


def _subclasses(base: type) -> Iterator[type]:
    subclass: type
    for subclass in type.__subclasses__(base):
        yield subclass
        yield from _subclasses(subclass)


def _shipped_with(base: type) -> dict[str, type]:
    """The subclasses that need no module in a config: those from the library of their base."""
    library = base.__module__.partition(".")[0]
    own = [cls for cls in _subclasses(base) if cls.__module__.startswith(f"{library}.")]
    nearest_last = sorted(own, key=lambda cls: -len(cls.__module__))
    usable = (cls for cls in nearest_last if not inspect.isabstract(cls))
    return dict(sorted({c.__name__: c for c in usable if not c.__name__.startswith("_")}.items()))


# Reading a constructor.


def options_of(target: Callable[..., object]) -> dict[str, Option]:
    """The keyword arguments of a class or function, with those that its `**options` pass on."""
    return _read_options(target)


@cache
def _read_options(target: Any) -> dict[str, Option]:
    options = {
        parameter.name: _option(parameter)
        for parameter in resolved_parameters(target)
        if parameter.kind not in _VARIADIC and not parameter.name.startswith("_")
    }
    if isinstance(target, type) and target.__base__ not in (None, object):
        own = inspect.signature(target.__init__).parameters  # type: ignore[misc]
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values()):
            inherited = options_of(target.__base__)
            found_some = (options.keys() - own.keys()) & inherited.keys()
            # The resolver also miscounts in `Base.__init__(self, ...)`, and loses the first option.
            code = getattr(vars(target).get("__init__"), "__code__", None)
            if not found_some or "super" not in getattr(code, "co_names", ()):
                return inherited | options
    return options


def _option(parameter: Any) -> Option:
    hint, required = parameter.annotation, parameter.default is _EMPTY
    default = None if required else parameter.default
    if hint is _EMPTY or isinstance(hint, str):
        telling = isinstance(default, enum.Enum | Path | tuple) or is_record(type(default))
        hint = (Path if isinstance(default, Path) else type(default)) if telling else Any
    elif default is None and not required and hint is not Any:
        hint = hint | None
    text = " ".join((getattr(parameter, "doc", None) or "").split())
    return Option(hint, default, required, text)


def plain_options(target: Callable[..., object]) -> dict[str, Option]:
    """Those of the options whose values are data and not objects, each with that part of its type.

    Only these become options of a network, a data set or a task.
    """
    return {
        name: dataclasses.replace(option, type=_plain_type(option.type))
        for name, option in options_of(target).items()
        if _plain_type(option.type) is not None and is_plain(option.default)
    }


def _plain_type(hint: Any) -> Any:
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        plain = [kind for kind in map(_plain_type, parts) if kind is not None]
        return reduce(operator.or_, plain) if set(plain) - {NoneType} else None
    if origin in _CONTAINERS:
        plain = [part if part is ... else _plain_type(part) for part in parts]
        if None in plain:
            return None
        return origin[tuple(plain)] if parts else hint
    if origin is Literal or hint in (Any, NoneType, Path, *_SCALARS, *_CONTAINERS):
        return hint
    return hint if isinstance(hint, enum.EnumType) or is_record(hint) else None


def is_record(hint: Any) -> bool:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint)


# From objects to plain data.


def to_plain(value: Any) -> Any:
    """`value` as JSON would give it back, which a checkpoint can store without a pickle."""

    def convert(item: Any) -> Any:
        if isinstance(item, Component):
            return {"class_path": item.name, "init_args": item.options}
        if isinstance(item, enum.Enum):
            return item.name
        if is_record(type(item)):
            fields = {f.name: getattr(item, f.name) for f in dataclasses.fields(item) if f.init}
            # Under an abstract base, such as Policy, the annotation does not tell the class.
            return (
                {"class_path": full_path(type(item)), **fields} if isinstance(item, ABC) else fields
            )
        if isinstance(item, Path):
            return str(item)
        if type(item).__module__ == "numpy":
            return item.tolist()
        raise TypeError(f"a {type(item).__name__} is not a number, text, list or mapping")

    return json.loads(json.dumps(value, default=convert))


def is_plain(value: Any) -> bool:
    try:
        to_plain(value)
    except TypeError:
        return False
    return True


# From plain data to objects.


class _WrongKind(InputError):
    """A value is not of one type, though it may be of another in a union."""

    def __init__(self, where: str, expected: str, value: Any) -> None:
        fault = " cannot be null" if value is None else f": expected {expected}, not {value!r}"
        super().__init__(f"{where}{fault}", key=where)
        self.expected = expected


class _Deferred(str):
    """Text that a config keeps as it is, and that `read` makes an object of when it is needed."""

    read: Callable[[str], Any]


def construct(
    target: Callable[..., _Base],
    values: Mapping[str, Any],
    where: str = "",
    base: type | None = None,
) -> _Base:
    """Call `target` with plain values, each given the type that its annotation asks for.

    `where` is the place of the values in a config, which an error then starts with.
    """
    for name, option in options_of(target).items():
        is_given = values.get(name) is not None or (name in values and option.nullable)
        if option.required and not is_given:
            key = f"{where}.{name}".lstrip(".")
            message = f"{key} is needed by {target.__name__}, and the data does not give it"
            raise InputError(message, key=key)
    return _call(target, typed_arguments(target, values, where, base), where)


def typed_arguments(
    target: Callable[..., object], values: Mapping[str, Any], where: str, base: type | None = None
) -> dict[str, Any]:
    arguments = dict(values)
    arguments |= arguments.pop("dict_kwargs", {})  # Lightning's key for undeclared arguments
    for name, option in options_of(target).items():
        if name in values:
            key = f"{where}.{name}".lstrip(".")
            arguments[name] = _typed_argument(values[name], option, key, base)
    return arguments


def _typed_argument(value: Any, option: Option, key: str, base: type | None) -> Any:
    is_data = isinstance(value, list | dict) and is_plain([value, option.default])
    if is_data and to_plain(value) == to_plain(option.default):
        return copy.deepcopy(option.default)  # which may have types that its annotation lacks
    if not is_plain(value) or is_record(type(value)):  # the run supplies objects too
        return value
    try:
        typed = from_plain(value, option.type, key, base)
    except _WrongKind:  # a config has been checked already, and a program may pass what it likes
        return value
    return built(typed, key)


def built(value: Any, where: str) -> Any:
    """`value` with each Component in it built."""
    if isinstance(value, Component):
        return value.build(where)
    if isinstance(value, _Deferred):
        return value.read(str(value))
    if type(value) in (list, tuple):
        return type(value)(built(item, where) for item in value)
    if type(value) is dict:
        return {key: built(item, where) for key, item in value.items()}
    return value


def _call(target: Callable[..., _Base], arguments: dict[str, Any], where: str) -> _Base:
    try:
        return target(**arguments)
    except InputError as error:
        message = str(error)
        if not where or "." in (error.key or "") or message.startswith(where.partition(".")[0]):
            raise
        starts_with_option = re.split(r"\W", message)[0] in options_of(target)
        message = f"{where}.{message}" if starts_with_option else f"{where}: {message}"
        raise InputError(message, key=f"{where}.{error.key}" if error.key else None) from error
    except ValueError as error:  # how a constructor refuses a value
        raise InputError(f"{where}: {target.__name__}: {error}".removeprefix(": ")) from error


def checked_arguments(
    known: Mapping[str, Option], given: Any, where: str, owner: str = "", base: type | None = None
) -> dict[str, Any]:
    """The `given` values with their options' types. Any other name is refused."""
    if not isinstance(given, Mapping):
        raise _WrongKind(where, "a section of `key: value` lines", given)
    arguments = {}
    for name, value in given.items():
        key = f"{where}.{name}".lstrip(".")
        if name not in known:
            raise unknown_option(key, [f"{where}.{other}".lstrip(".") for other in known], owner)
        option = known[name]
        arguments[name] = from_plain(_over(option.default, value), option.type, key, base)
    return arguments


def unknown_option(key: str, known: Collection[str], owner: str = "") -> InputError:
    message = f"{key} is not an option"
    if close := difflib.get_close_matches(key, known, 1, cutoff=0.85):
        message += f"; did you mean {close[0]}?"
    elif owner:
        message += f" of {owner}"
    return InputError(message, key=key)


def _over(default: Any, value: Any) -> Any:
    """A mapping changes its option's default key by key, unless it names another class."""
    if not isinstance(value, Mapping) or _is_spec(value):
        return value
    if (isinstance(default, Mapping) or is_record(type(default))) and is_plain(default):
        return to_plain(default) | dict(value)
    return value


def from_plain(value: Any, hint: Any, where: str, base: type | None = None) -> Any:
    """`value` as the type `hint`. An error names it as `where`.

    A value that names a class becomes a Component, so nothing with side effects is built yet.
    Where there is no annotation to ask for a class, only a subclass of `base` may be named.
    """
    if isinstance(value, FlagText):
        return _from_flag(str(value), hint, where, base)
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind is Annotated:
        return from_plain(value, parts[0], where, base)
    if kind in (Union, UnionType):
        return _from_union(value, parts, where, base)
    if kind is Literal:
        for choice in parts:
            if str(choice) == str(value):
                return choice
        raise _WrongKind(where, f"one of {', '.join(map(str, parts))}", value)
    if kind in _SCALARS:
        return _from_scalar(value, kind, where)
    if kind in (list, tuple, Sequence):
        return _from_list(value, kind, parts, where, base)
    if kind in (dict, Mapping):
        return _from_mapping(value, parts, where, base)
    if kind is Component:
        return component_of(value, parts[0], where)
    if kind is Any or not isinstance(kind, type):
        if base and _is_spec(value):
            return component_of(value, base, where)
        is_container = type(value) in (list, dict)
        return from_plain(value, type(value), where, base) if is_container else value
    return _from_class(value, kind, where)


def _from_flag(text: str, hint: Any, where: str, base: type | None) -> Any:
    """A flag's text is read as YAML, unless only the text itself fits the option."""
    try:
        parsed = parse_yaml(text, f"--{where}")
    except InputError:  # such as the pattern *.bias
        return from_plain(text, hint, where, base)
    accepts_text = hint is str or str in get_args(hint)
    if isinstance(parsed, str) or (hint is str and parsed is not None):
        return from_plain(text, hint, where, base)
    if accepts_text and get_origin(hint) in (Union, UnionType):
        others = [part for part in get_args(hint) if part is not str]
        with suppress(_WrongKind):
            return _from_union(parsed, others, where, base)
        return text
    return from_plain(parsed, hint, where, base)


def _from_union(value: Any, parts: Sequence[Any], where: str, base: type | None) -> Any:
    if type(value) in parts and type(value) in (NoneType, *_SCALARS):
        return value
    expected = []
    for part in sorted(set(parts) - {NoneType}, key=lambda part: (part is str, parts.index(part))):
        try:
            return from_plain(value, part, where, base)
        except _WrongKind as error:
            if error.key != where:  # the kind was right, and something inside it is wrong
                raise
            expected.append(error.expected)
    raise _WrongKind(where, " or ".join(dict.fromkeys(expected)), value)


def _from_scalar(value: Any, kind: type, where: str) -> Any:
    read = value
    if isinstance(value, str) and kind is not str:  # a number in quotes
        with suppress(InputError):
            read = parse_yaml(value, where)
    if type(read) is kind and not (isinstance(read, float) and math.isnan(read)):
        return read
    if type(read) is int and kind in (float, str):
        return kind(read)
    raise _WrongKind(where, _SCALARS[kind], value)


def _from_list(value: Any, kind: type, parts: Sequence[Any], where: str, base: type | None) -> Any:
    if not isinstance(value, list | tuple):
        raise _WrongKind(where, "a list", value)
    if kind is not tuple or not parts or ... in parts:
        parts = [parts[0] if parts else Any] * len(value)
    elif len(parts) != len(value):
        raise _WrongKind(where, f"a list of {len(parts)}", value)
    items = [from_plain(item, part, where, base) for item, part in zip(value, parts, strict=True)]
    return tuple(items) if kind is tuple else items


def _from_mapping(value: Any, parts: Sequence[Any], where: str, base: type | None) -> Any:
    if not isinstance(value, Mapping):
        raise _WrongKind(where, "`key: value` lines", value)
    key_hint, item_hint = parts or (Any, Any)
    holds_mappings = (get_origin(item_hint) or item_hint) in (dict, Mapping, Any)
    if key_hint is str and not (holds_mappings or is_record(item_hint)):
        value = dict(_rejoined(value))
    return {
        _key(key, key_hint, where, base): from_plain(item, item_hint, f"{where}.{key}", base)
        for key, item in value.items()
    }


def _rejoined(value: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Configs split keys at their dots, also those of a mapping by site."""
    for key, item in value.items():
        if isinstance(item, Mapping) and not _is_spec(item):
            yield from ((f"{key}.{rest}", leaf) for rest, leaf in _rejoined(item))
        else:
            yield key, item


def _key(key: Any, hint: Any, where: str, base: type | None) -> Any:
    """Files turn keys into text, and a lookup by a number would then miss in silence."""
    is_number = str(key).removeprefix("-").isdecimal()
    if hint is int and not is_number:
        raise InputError(f"{where}: expected whole numbers as keys, not {key!r}", key=where)
    if hint is Any and base and is_number:
        raise InputError(
            f"{where}: the key {key} may be a number, text or part of a site's name; annotate the "
            "option as dict[int, float], dict[str, float] or the like",
            key=where,
        )
    return from_plain(key, hint, where)


def _from_class(value: Any, cls: type, where: str) -> Any:
    if isinstance(value, cls):
        return value
    if isinstance(cls, enum.EnumType):
        members: Any = cls
        for member in members:
            if value in (member.name, member.value):
                return member
        raise _WrongKind(where, " or ".join(member.name for member in members), value)
    if is_record(cls) and not _is_spec(value) and not issubclass(cls, ABC):
        return _call(cls, checked_arguments(options_of(cls), value, where), where)
    if isinstance(value, str) and cls is Path:
        return Path(value)
    read = partial(import_object, key=where) if cls is Callable else text_reader(cls)
    if isinstance(value, str) and read:  # a function's path, or such as a timedelta
        deferred = _Deferred(value)
        deferred.read = read
        return deferred
    if _is_spec(value) or (isinstance(value, str) and inspect.isabstract(cls)):
        return component_of(value, cls, where)
    raise _WrongKind(where, f"a {cls.__name__}", value)


def _is_spec(value: Any) -> bool:
    return isinstance(value, Mapping) and "class_path" in value


def component_class(name: Any, base: type[_Base], where: str) -> type[_Base]:
    if not isinstance(name, str):
        raise _WrongKind(where, "a class's name or a class_path", name)
    return find_class(str(name), base, _shipped_with(base), where)


def component_of(spec: Any, base: type[_Base], where: str) -> Component[_Base]:
    """From a subclass's name, or a `class_path` with options beside it or under `init_args`."""
    if isinstance(spec, Component):
        return spec
    spec = {"class_path": spec} if isinstance(spec, str) else spec
    if not _is_spec(spec):
        raise _WrongKind(where, "a class's name or a class_path", spec)
    cls = component_class(spec["class_path"], base, where)
    given = {name: value for name, value in spec.items() if name != "class_path"}
    given |= _from_mapping(given.pop("init_args", None) or {}, (str, Any), where, None)
    # The run gives an optimizer its parameters.
    known = {name: option for name, option in options_of(cls).items() if name != "params"}
    for name, option in known.items():
        if option.required and name not in given:
            raise InputError(f"{where}.{name}: {cls.__name__} needs this option", key=where)
    if "dict_kwargs" in given:
        known["dict_kwargs"] = Option(dict[str, Any], {}, required=False, help="")
    values = checked_arguments(known, given, where, cls.__name__, base)
    return with_defaults(_shortest_path(cls), cls, known, values, base)
