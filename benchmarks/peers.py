"""Our time beside nanochat's, nanoGPT's and timm's, each in its best mode.

python -m benchmarks.peers --nanochat DIR --nanogpt DIR --text FILE
The folders are checkouts of the two, and the file is Tiny Shakespeare.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import timm
import torch
from torch import nn
from torch.nn import functional

import orthores
from benchmarks.timing import Row, compare, seconds
from orthores.runs.hardware import keep_freed_memory
from orthores.training.compiling import compile_network

CPU = torch.device("cpu")
# The fewest steps that we found to bring each peer to a loss of 1.76, at its best rate and mode.
PEER_RUNS = [
    ("nanochat", "--steps 520 --rate 0.045 --depth 2 --bf16"),
    ("nanochat", "--steps 400 --rate 0.03 --bf16"),
    ("nanogpt", "--steps 2000 --rate 5e-3 --bf16"),
]


def timed(*words: object) -> tuple[float, str]:
    """A whole command, with empty caches."""
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "ORTHORES_CACHE"], cache)
        start = time.perf_counter()
        said = subprocess.check_output([sys.executable, *map(str, words)], env=env, text=True)
        return time.perf_counter() - start, said


def to_a_loss(options: argparse.Namespace) -> Iterator[Row]:
    recipe = "--config=configs/recipes/gpt_fast_cpu.yaml", f"--data.root={options.text}"
    for seed in range(3):
        with tempfile.TemporaryDirectory() as run:
            taken, _ = timed(
                "train.py", "fit", *recipe, f"--seed_everything={seed}", f"--run_dir={run}"
            )
            loss = json.loads(Path(run, "result.json").read_text())["val_loss"]
        yield f"gpt_fast_cpu, seed {seed}", f"loss {loss:.3f} in {taken:.1f} s"
    for peer, flags in PEER_RUNS:
        places = getattr(options, peer), options.text
        taken, said = timed("benchmarks/peer_training.py", peer, *places, *flags.split())
        found = json.loads(said.splitlines()[-1])
        yield (
            f"{peer} {flags}",
            f"loss {found['loss']:.3f} in {taken:.1f} s, {found['compiling']:.1f} of it compiling",
        )


def in_each_mode(make: Callable[[], nn.Module], loss: Callable, compile: Callable) -> dict:
    """A step for each mode, by its name."""
    steps = {}
    for is_compiled, bf16 in product([False, True], repeat=2):
        net = make()
        if is_compiled:
            compile(net)

        def step(net=net, bf16=bf16) -> None:
            net.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                value = loss(net)
            value.backward()

        steps[f"{'compiled' if is_compiled else 'eager'} {'bf16' if bf16 else 'float32'}"] = step
    return steps


def against(name: str, ours: dict, theirs: dict) -> Iterator[Row]:
    best = []
    for whose, steps in ("ours", ours), ("theirs", theirs):
        times = {mode: min(seconds(step, CPU) for _ in range(5)) for mode, step in steps.items()}
        yield f"{name}, {whose}, ms", {mode: round(1000 * time) for mode, time in times.items()}
        best.append(steps[min(times, key=times.get)])
    yield f"{name}, our best over their best", compare(*best, device=CPU, rounds=20)


def steps(options: argparse.Namespace) -> Iterator[Row]:
    """Forward and backward, of our orthogonal model and the peer's linear one of that shape."""
    sys.path.insert(0, options.nanogpt)
    from model import GPT, GPTConfig

    whole, ids = partial(nn.Module.compile, dynamic=False), torch.randint(65, (12, 64))
    ours = in_each_mode(
        partial(orthores.create_model, "gpt_nano", vocab_size=65, context=64),
        lambda net: functional.cross_entropy(net(ids).flatten(0, 1), ids.flatten()),
        compile_network,
    )
    nanogpt = partial(GPT, GPTConfig(64, 65, 4, 4, 128, dropout=0.0, bias=False))
    theirs = in_each_mode(nanogpt, lambda net: net(ids, ids)[1], whole)
    yield from against("gpt_nano and nanoGPT, 12 x 64", ours, theirs)

    for arch, width, heads, patch, batch in ("vit_nano", 96, 3, 8, 128), ("vit_s", 384, 6, 4, 16):
        torch.compiler.reset()
        images, labels = torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,))

        def loss(net, images=images, labels=labels):
            return functional.cross_entropy(net(images), labels)

        shared = {"patch_size": patch, "depth": 6, "num_classes": 10}
        ours = in_each_mode(partial(orthores.create_model, arch, **shared), loss, compile_network)
        stock = partial(
            timm.models.VisionTransformer, 32, embed_dim=width, num_heads=heads, **shared
        )
        theirs = in_each_mode(stock, loss, whole)
        yield from against(f"{arch} and timm, patch {patch}, batch {batch}", ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "nanochat", "nanogpt", "text":
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--only", choices=["to_a_loss", "steps"])
    options = parser.parse_args()
    keep_freed_memory()  # as `fit` does, and here for the peers' steps too
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for measure in to_a_loss, steps:
        if options.only in (None, measure.__name__):
            for name, figure in measure(options):
                print(f"{name}: {figure}", flush=True)


if __name__ == "__main__":
    main()
