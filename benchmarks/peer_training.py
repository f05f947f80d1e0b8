"""Train nanochat's or nanoGPT's own model and optimizer on Shakespeare, from a checkout of it.

It imports nothing of ours, so that the peer's time is its own. It prints one line of JSON.
"""

import argparse
import json
import math
import os
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional

CONTEXT, BATCH, WIDTH = 64, 12, 128


def nanochat(options, vocab_size):
    """With the schedules of its base_train.py, and its other rates at 0.3 of their defaults."""
    os.environ["NANOCHAT_DTYPE"] = "bfloat16" if options.bf16 else "float32"
    from nanochat.gpt import GPT, GPTConfig

    net = GPT(GPTConfig(CONTEXT, vocab_size, options.depth, 4, 4, WIDTH, window_pattern="L"))
    net.init_weights()
    optimizer = net.setup_optimizer(0.3 * 0.004, 0.3 * 0.2, options.rate, scalar_lr=0.3 * 0.5)

    def schedule(step):
        left = min(1, (1 - step / options.steps) / 0.65)
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * (0.05 + 0.95 * left)
            if group["kind"] == "muon":
                group["momentum"] = 0.85 + 0.1 * min(step / 400, 1)

    return net, optimizer, schedule, lambda model, ids: model(ids)


def nanogpt(options, vocab_size):
    """As its train_shakespeare_char.py on a CPU."""
    from model import GPT, GPTConfig

    net = GPT(GPTConfig(CONTEXT, vocab_size, options.depth, 4, WIDTH, dropout=0.0, bias=False))
    optimizer = net.configure_optimizers(0.1, options.rate, (0.9, 0.99), "cpu")

    def schedule(step):
        cosine = (1 + math.cos(math.pi * (step - 100) / (options.steps - 100))) / 2
        rate = options.rate * (step + 1) / 101 if step < 100 else 1e-4 + cosine * options.rate
        for group in optimizer.param_groups:
            group["lr"] = rate
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)

    def logits(model, ids):
        with torch.autocast("cpu", torch.bfloat16, enabled=options.bf16):
            return model(ids, ids)[0]  # without targets, it gives those of the last token alone

    return net, optimizer, schedule, logits


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("peer", choices=["nanochat", "nanogpt"])
    parser.add_argument("checkout")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--eager", action="store_true")
    options = parser.parse_args()
    sys.path.insert(0, options.checkout)
    if options.eager:
        torch.compiler.set_stance("force_eager")
    torch.manual_seed(0)

    alphabet, ids = torch.tensor(list(options.text.read_bytes())).unique(return_inverse=True)
    cut = int(0.9 * len(ids))
    train, val = (part.unfold(0, CONTEXT + 1, CONTEXT) for part in (ids[:cut], ids[cut:]))
    net, optimizer, schedule, logits = globals()[options.peer](options, len(alphabet))
    compiled = net if options.eager else torch.compile(net, dynamic=False)

    def loss(model, windows):
        found = logits(model, windows[:, :-1].contiguous())
        return functional.cross_entropy(found.float().flatten(0, 1), windows[:, 1:].flatten())

    order, seconds = torch.randperm(len(train)), []
    for step in range(options.steps):
        start = time.perf_counter()
        loss(compiled, train[order[(step * BATCH + torch.arange(BATCH)) % len(train)]]).backward()
        schedule(step)
        optimizer.step()
        net.zero_grad()
        seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        total = sum(loss(net, windows).item() * len(windows) for windows in val.split(BATCH))
    usual = sorted(seconds)[len(seconds) // 2]
    compiling = 0 if options.eager else sum(seconds[:3]) - 3 * usual
    print(json.dumps({"loss": total / len(val), "compiling": compiling, "step": usual}))


if __name__ == "__main__":
    main()
