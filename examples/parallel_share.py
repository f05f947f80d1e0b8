"""How much of each branch output lies along the stream, in three pretrained models.

    python examples/parallel_share.py FOLDER_OF_PHOTOS --out parallel_share.png

Needs the transformers extra, and downloads about 0.7 GB of weights.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import timm
import torch
import transformers
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image
from torch import Tensor, nn

import orthores
from orthores.policies import Linear, Orthogonal

RESNET = "timm/resnet18.a1_in1k"
VIT = "google/vit-base-patch16-224"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_IMAGES = 64
COLOURS = {"attn": "#0072B2", "mlp": "#D55E00", "conv": "#009E73"}
TEXT = (
    "A river begins as rain on high ground. The water gathers in small streams, which join one "
    "another on their way down the valley. Near the source the current is fast and cuts into the "
    "rock. Further on the land is flatter, so the river slows, widens and drops the sand that it "
    "has carried. Towns grew up along its banks because boats could bring grain and timber more "
    "cheaply than carts. Every few years it floods, and the mud that it leaves makes the fields "
    "fertile. At last it reaches the sea, where the sun lifts the water into clouds again."
)


def pretrained_models(photos: list[Image.Image]) -> Iterator[tuple[str, nn.Module, Tensor]]:
    resnet = timm.create_model(RESNET.removeprefix("timm/"), pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet))
    yield RESNET, resnet, torch.stack([transform(photo) for photo in photos])

    vit = transformers.AutoModelForImageClassification.from_pretrained(VIT)
    processor = transformers.AutoImageProcessor.from_pretrained(VIT)
    yield VIT, vit, processor(photos, return_tensors="pt").pixel_values

    llama = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    yield LANGUAGE_MODEL, llama, tokenizer(TEXT, return_tensors="pt").input_ids


def parallel_shares(model: nn.Module, inputs: Tensor) -> dict[str, dict[int, float]]:
    """By kind and block, the mean over tokens or pixels of |f_par|^2 / |f|^2, in percent.

    The ratio is taken per token: a few tokens of huge norm would decide a ratio of means.
    """
    shares: dict[str, dict[int, float]] = {}

    def record(site: orthores.ResidualSite, args: tuple[Tensor, Tensor]) -> None:
        share = torch.cosine_similarity(*args, dim=site.info.feature_dim).square().mean()
        shares.setdefault(site.info.kind, {})[site.info.block] = 100 * share.item()

    hooks = [site.register_forward_pre_hook(record) for site in orthores.find_sites(model)]
    model(inputs)
    for hook in hooks:
        hook.remove()
    return shares


def predictions(model: nn.Module, inputs: Tensor) -> Tensor:
    output = model(inputs)
    return getattr(output, "logits", output).argmax(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help=f"its first {MAX_IMAGES} JPEG or PNG files count")
    parser.add_argument("--out", type=Path, default=Path("parallel_share.png"))
    args = parser.parse_args()
    files = sorted(
        path
        for path in args.folder.rglob("[!.]*")
        if path.suffix.lower() in (".jpg", ".jpeg", ".png")
    )
    if not files:
        parser.error(f"{args.folder}: holds no JPEG or PNG file")
    photos = [Image.open(path).convert("RGB") for path in files[:MAX_IMAGES]]

    figure = Figure(figsize=(11, 3.3), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for axes, (name, model, inputs) in zip(panels, pretrained_models(photos), strict=True):
        stock = predictions(model.eval(), inputs)
        orthores.retrofit(model, Linear(), inputs[:1])
        for kind, shares in parallel_shares(model, inputs).items():
            axes.plot(list(shares), list(shares.values()), ".-", color=COLOURS[kind], label=kind)
        axes.set(title=name, xlabel="Block")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
        for policy in Linear(), Orthogonal():
            orthores.apply_policy(model, policy)
            kept = (predictions(model, inputs) == stock).sum()
            print(f"{name}: {type(policy).__name__} keeps {kept} of {stock.numel()} predictions")
    panels[0].set(ylabel="Parallel share of the branch (%)", ylim=(0, None))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=130)


if __name__ == "__main__":
    main()
