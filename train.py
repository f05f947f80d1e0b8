"""The command line: `python train.py --help`. The installed `orthores` is the same program."""

from orthores.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
