"""`generate`: a prompt in, a language model's continuation out."""

import argparse
import math
from pathlib import Path

import torch
from torch import Tensor

from orthores.cli.arguments import Arguments
from orthores.errors import InputError
from orthores.exchange.text_model import TextModel, load_text_model
from orthores.seeds import seeded_generator


def main(args: list[str]) -> int:
    parser = Arguments("generate", "Print a prompt and a language model's continuation of it.")
    add = parser.add_argument
    add_model_arguments(parser)
    add("--prompt", default="", help="the text to continue (default: the start of a document)")
    add("--max_tokens", type=int, default=256, help="the most tokens to add (default: 256)")
    add("--temperature", type=float, default=0.8, help="0 takes the likeliest token (default: 0.8)")
    add("--top_k", type=int, default=200, help="draw among this many tokens (default: 200)")
    add("--seed", type=int, default=0, help="another seed gives another sample (default: 0)")
    options = parser.parse_args(args)
    for name, least in ("max_tokens", 1), ("top_k", 1), ("temperature", 0):
        if not least <= getattr(options, name) < math.inf:
            raise InputError(f"--{name} must be {least} or more, not {getattr(options, name)}")

    model = open_model(options)
    try:
        model.encode(options.prompt)
    except (InputError, UnicodeError, TypeError) as error:
        raise InputError(f"--prompt: {error}") from error
    generator = seeded_generator(options.seed, "generate")

    def draw(logits: Tensor) -> int:
        top = logits.double().cpu().topk(min(options.top_k, len(logits)))
        if not top.values[0].isfinite():
            raise InputError(f"{options.ckpt_path}: the model's logits are not finite")
        if options.temperature == 0:
            return int(logits.argmax())  # the first of equals, as in transformers
        weights = ((top.values - top.values[0]) / options.temperature).exp()
        return int(top.indices[torch.multinomial(weights, 1, generator=generator)])

    print(options.prompt + model.complete(options.prompt, options.max_tokens, draw))
    return 0


def add_model_arguments(parser: Arguments) -> None:
    add = parser.add_argument
    add("--ckpt_path", type=Path, required=True, help="a checkpoint, or an export's folder")
    add("--tokenizer", help="bytes or a Hugging Face tokenizer, if the model has no vocabulary")
    add("--context", type=int, help="read at most this many tokens at once (default: as trained)")
    parser.add_device()
    parser.add_policy_override()


def open_model(options: argparse.Namespace) -> TextModel:
    return load_text_model(
        options.ckpt_path, options.device, options.policy, options.tokenizer, options.context
    )
