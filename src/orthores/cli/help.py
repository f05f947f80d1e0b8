"""`--help` for the commands that take a config. Its text is the constructors' docstrings."""

import argparse
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import Profiler
from torch.optim import Optimizer

from orthores.config.components import (
    Option,
    component_class,
    is_plain,
    is_record,
    options_of,
    to_plain,
)
from orthores.config.layers import Assignment, in_force, last_value
from orthores.data.factory import DATA_SETS
from orthores.errors import InputError
from orthores.models.factory import NAMED, PREFIXES
from orthores.residual.spec import SHIPPED
from orthores.runs.config import explaining, own_options
from orthores.runs.configuring import DEFAULT_CLASSES, SELECTORS, TASKS, Selection
from orthores.training import Schedule, StreamMonitor

_BASES = {
    "optimizer": Optimizer,
    "schedule": Schedule,
    "trainer.callbacks": Callback,
    "trainer.logger": Logger,
    "trainer.profiler": Profiler,
}
_OWN = "or the import path of your own"
_CHOICES = {
    "config": "A YAML file of these options. Files apply in order, and then flags. A path under "
    "configs/ that does not exist here is taken from the package.",
    "model.arch": f"{', '.join([*NAMED, *PREFIXES])}, {_OWN} nn.Module. The default is "
    f"{SELECTORS['model.arch']}.",
    "model.policy": f"The residual rule: {', '.join(SHIPPED)}, {_OWN}. Set its options as "
    "--model.policy.p 0.3; --model.policy.help explains them all. Naming a policy drops the "
    "options given before. The default is Orthogonal.",
    "data.name": f"{', '.join(DATA_SETS)}, hub/NAME, {_OWN} DataModule. The default is "
    f"{SELECTORS['data.name']}.",
    "task": f"{', '.join(TASKS)}, {_OWN} Task. By default the data picks it.",
    "optimizer": "Any torch optimizer, by name or class path; AdamW by default. Set its options as "
    "--optimizer.lr 1e-3; --optimizer.help NAME lists them. Another class keeps those already set "
    "that it has too.",
    "groups": "Parameters with a rate, decay or optimizer of their own, as in --groups.NAME.match "
    "'head.*' --groups.NAME.lr 0.01. configs/optimizers/ has examples.",
    "schedule": "WarmupCosine (the default), WarmupStableDecay, MultiStep, or the class path of "
    "your own Schedule. --schedule.help NAME lists its options.",
}


def print_help(
    command: str, assignments: Sequence[Assignment], topic: str | None, name: str | None
) -> None:
    """`topic` is an option that names a class, such as the optimizer, and `name` that class."""
    if topic == "model.policy":
        print(_policy_help())
        return
    parser = argparse.ArgumentParser(
        prog=f"train.py {command}",
        usage="%(prog)s [--config FILE]... [--KEY VALUE]...",
        description="Each option is also a key of a config file. The options of the network, data "
        "and task are those of the classes that this command chooses.",
    )
    if topic is None:
        parser.add_argument(
            "--print_config", action="store_true", help="Print the result, and exit."
        )
        groups = _every_option(in_force(assignments))
    elif topic in _BASES:
        chosen = name or last_value(assignments, topic) or DEFAULT_CLASSES.get(topic)
        cls: type = component_class(chosen, _BASES[topic], topic)
        options = {key: option for key, option in options_of(cls).items() if key != "params"}
        groups = {cls.__name__: dict(_explained(f"{topic}.", options))}
    else:
        raise InputError(f"--{topic}.help: {topic} names no class; --help lists every option")
    for title, texts in groups.items():
        group = parser.add_argument_group(title)
        for key, text in texts.items():
            group.add_argument(f"--{key}", metavar="VALUE", help=text.replace("%", "%%"))
    parser.print_help()


def _every_option(assignments: Sequence[Assignment]) -> dict[str, dict[str, str]]:
    with explaining(assignments):
        selection = Selection.of(assignments)
        of_classes = {
            f"The {title}, here {selection.owner(section)}": dict(
                _explained(f"{section}.", selection.options[section])
            )
            for section, title in (("model", "network"), ("data", "data"), ("task", "task"))
        }
    own, stream = own_options(), dict(options_of(StreamMonitor))
    trainer = {"trainer": own.pop("trainer")}
    del stream["inputs"]
    return {
        "What to train": _CHOICES,
        "The run": dict(_explained("", own)),
        **of_classes,
        "Stream statistics": dict(_explained("stream.", stream)),
        "Lightning's Trainer": dict(_explained("", trainer)),
    }


def _explained(prefix: str, options: Mapping[str, Option]) -> Iterator[tuple[str, str]]:
    for name, option in options.items():
        if is_record(option.type):
            inner = {
                key: replace(part, default=getattr(option.default, key, part.default))
                for key, part in options_of(option.type).items()
            }
            yield from _explained(f"{prefix}{name}.", inner)
            continue
        default = json.dumps(to_plain(option.default)) if is_plain(option.default) else "its own"
        note = "needed, unless the data gives it" if option.required else f"default: {default}"
        yield f"{prefix}{name}", f"{option.help} ({_type_name(option.type)}; {note})".lstrip()


def _type_name(hint: Any) -> str:
    text = hint.__name__ if isinstance(hint, type) else str(hint)
    return re.sub(r"\b[a-z_][\w.]*\.(?=\w)", "", text).replace("NoneType", "None")


def _policy_help() -> str:
    pages = []
    for name, cls in SHIPPED.items():
        options = inspect.signature(cls).parameters.values()
        defaults = [o.name if o.default is o.empty else f"{o.name}={o.default}" for o in options]
        text = (inspect.getdoc(cls) or "").replace("\n\nArgs:", "").replace("\n", "\n  ")
        pages.append(f"{name}({', '.join(defaults)})\n  {text}")
    return "\n\n".join(pages)
