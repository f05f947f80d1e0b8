"""argparse for the commands that take no config."""

import argparse
from typing import NoReturn

from orthores.errors import InputError

__all__: list[str] = []


class Arguments(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(prog=f"train.py {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")
