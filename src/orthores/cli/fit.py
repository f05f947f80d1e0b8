"""`fit`, and the reading of a config from the words of any command."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from orthores.cli.help import print_help
from orthores.config.layers import Assignment, read_arguments
from orthores.runs.config import RunConfig
from orthores.runs.fit import config_for_fit, fit
from orthores.runs.signals import is_child_rank

_HELP = re.compile(r"-h|--(?:(\S+)\.)?help(?:=(.*))?")


def main(args: list[str]) -> int:
    command = shlex.join([Path(sys.argv[0]).name, "fit", *args])
    config = shown_if_asked(config_for_fit(read_words("fit", args), command), args)
    try:
        result = fit(config)
    except SystemExit as stopped:  # a signal has made the run save
        if not isinstance(stopped.code, int):
            raise
        return stopped.code
    # The parent reports, and would take any other status for a lost rank.
    return 3 if result.status == "diverged" and not is_child_rank() else 0


def read_words(command: str, args: Sequence[str]) -> list[Assignment]:
    """What the files and flags set. If the words ask for help, this prints it and exits."""
    words = [word for word in args if word != "--print_config"]
    for index, word in enumerate(words):
        if asked := _HELP.fullmatch(word):
            topic, after = asked[1], words[index + 1 :]
            name = asked[2] or next(iter(after), None) if topic else None
            others = words[:index] if topic else [*words[:index], *after]
            print_help(command, read_arguments(others), topic, name)
            raise SystemExit(0)
    return read_arguments(words)


def shown_if_asked(config: RunConfig, args: Sequence[str]) -> RunConfig:
    """Answers `--print_config`, and then exits."""
    if "--print_config" in args:
        print(yaml.safe_dump(config.as_plain(), sort_keys=False), end="")
        raise SystemExit(0)
    return config
