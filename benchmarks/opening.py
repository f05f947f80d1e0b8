"""Opening a data set as `fit` does, with all its checks: into an empty cache, and then again.

python -m benchmarks.opening folder DIR image_size=32
python -m benchmarks.opening text book.txt
"""

import argparse
import resource
import tempfile
import time

import yaml

from orthores.data import create_datamodule


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description="Opening a data set.")
    parser.add_argument("name")
    parser.add_argument("root")
    parser.add_argument("options", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    pairs = (option.split("=") for option in arguments.options)
    options = {key: yaml.safe_load(value) for key, value in pairs}
    before, seconds = _peak_mib(), []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(4):
            start = time.perf_counter()
            data = create_datamodule(
                arguments.name, root=arguments.root, cache_dir=cache, **options
            )
            data.open_splits()
            seconds.append(time.perf_counter() - start)
    first, again, memory = seconds[0], sorted(seconds[1:])[1], _peak_mib() - before
    print(f"first {first:.2f} s, again {again:.2f} s, {memory:.0f} MiB more at the peak")


if __name__ == "__main__":
    main()
