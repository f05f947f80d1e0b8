"""`check-data`: what a config's data set holds, and what in it cannot be read."""

from pathlib import Path

from orthores.cli.arguments import Arguments
from orthores.cli.fit import read_words, shown_if_asked
from orthores.data.factory import check_data
from orthores.runs.configuring import read_config
from orthores.runs.experiment import data_for_network


def main(args: list[str]) -> int:
    parser = Arguments("check-data", "Read a config's data set, and say what it holds.")
    parser.epilog = "--config and the --data options are as for fit."
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/check-data"),
        help="the folder for the picture of a batch of images (default: %(default)s)",
    )
    options, rest = parser.parse_known_args(args)
    config = shown_if_asked(read_config(read_words("check-data", rest)), rest)
    with config.explaining("data.root"):
        check = check_data(data_for_network(config), options.out)
    print(check.text)
    return 0 if check.ok else 2
