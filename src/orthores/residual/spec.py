"""Policies as plain data, `{"class_path": ..., "init_args": {...}}`, as files hold them."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from orthores import policies
from orthores.config.components import component_of, full_path
from orthores.errors import InputError
from orthores.residual.policy import Policy, arguments_of

# The rules that a config may name without a module.
SHIPPED: dict[str, type[Policy]] = {
    name: cls
    for name, cls in inspect.getmembers(policies, inspect.isclass)
    if issubclass(cls, Policy) and cls is not Policy
}


def to_spec(policy: Policy) -> dict[str, Any]:
    """Plain data from which `from_spec` builds an equal policy."""
    cls, arguments = type(policy), arguments_of(policy)
    spec = {
        "class_path": _class_path(cls),
        "init_args": {name: _plain(value, cls, name) for name, value in arguments.items()},
    }
    if arguments_of(cls(**arguments)) != arguments:
        raise TypeError(
            f"{cls.__name__} changes its arguments before keeping them, so it would load as "
            "another rule; keep each argument as it was given"
        )
    return spec


def reloadable_spec(policy: Policy) -> dict[str, Any]:
    """`to_spec`, which fails now if a file that holds it would fail to load."""
    spec = to_spec(policy)
    from_spec(json.loads(json.dumps(spec)))
    return spec


def from_spec(spec: Any, where: str = "policy") -> Policy:
    """Build a policy from a name or a spec. Errors start with `where`."""
    if isinstance(spec, Policy):
        return spec
    try:
        return component_of(spec, Policy, where).build(where)  # type: ignore[type-abstract]
    except TypeError as error:
        raise InputError(f"{where}: {error}") from error


def is_same_policy(policy: Policy, spec: Any) -> bool:
    """Also if `spec` was stored before its class gained an option."""
    try:
        own = to_spec(policy)
        same_class = isinstance(spec, Mapping) and spec.get("class_path") == own["class_path"]
        return same_class and own == to_spec(from_spec(spec))
    except (TypeError, InputError):  # it cannot be stored, or the stored one cannot be built
        return False


def _class_path(cls: type) -> str:
    is_shipped = SHIPPED.get(cls.__name__) is cls
    return f"{policies.__name__}.{cls.__name__}" if is_shipped else full_path(cls)


def _plain(value: Any, owner: type, name: str) -> Any:
    if isinstance(value, Policy):
        return to_spec(value)
    if isinstance(value, list | tuple):
        return [_plain(item, owner, name) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item, owner, name) for key, item in value.items()}
    if isinstance(value, float):
        return float(value)  # NumPy's float64 is a float that would need a pickle
    if value is None or type(value) in (bool, int, str):
        return value
    raise TypeError(
        f"{owner.__name__}.{name} holds a {type(value).__name__}; a policy's arguments must be "
        "numbers, text, lists or policies, so that a checkpoint can store them"
    )


def default_arguments(policy: Policy) -> dict[str, Any]:
    """The defaults of the policy's options as plain data, and of those of the policies in it."""
    defaults = {}
    for name, parameter in inspect.signature(type(policy)).parameters.items():
        value = getattr(policy, name)
        if value == parameter.default:
            defaults[name] = _plain(value, type(policy), name)
        elif isinstance(value, Policy):
            defaults[name] = default_arguments(value)
    return defaults


def short_name(policy: Policy) -> str:
    """The class and the options that are not at their defaults: `Stochastic(p=0.3)`."""
    defaults = inspect.signature(type(policy)).parameters
    changed = ", ".join(
        f"{name}={short_name(value) if isinstance(value, Policy) else _plain(value, Policy, name)}"
        for name, value in arguments_of(policy).items()
        if value != defaults[name].default
    )
    return f"{type(policy).__name__}({changed})" if changed else type(policy).__name__
