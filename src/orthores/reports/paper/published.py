"""The paper's scores, and whether an arm ran the recipe behind one.

published.csv holds results from the tables of Oh, Cho, Kim, Choi and Yu, "Revisiting Residual
Connections: Orthogonal Updates for Stable and Efficient Deep Networks", NeurIPS 2025.

The recipes are restated here because users edit the files in configs/, and an edited recipe is
no longer the paper's.
"""

import csv
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from orthores.config.identity import Settings
from orthores.reports.comparison import Comparison, is_under
from orthores.reports.stored_run import policy_class
from orthores.reports.table import Cell, Value

PUBLISHED_NOTE = "Published values are those of Oh et al. (2025), for arms with their recipe."


@dataclass(frozen=True)
class Published:
    table: int
    mean: float
    std: float


# Where a recipe does not give one of these, it must be null, false or zero. Any other setting
# that is neither in the recipe nor immaterial is a departure, unless it is at its default.
_OFF = re.compile(
    r"""init_from
    |model\.(patch_size|width|depth|heads|stem|final_norm|drop_path|pretrained|label_smoothing
        |decay_policy_parameters)
    |data\.(holdout|subset|val_subset)
    |data\.augment\.(randaugment_ops|erase_probability|mixup|cutmix)
    |optimizer\.(amsgrad|maximize|differentiable|dampening|nesterov)
    |schedule\.(warmup_epochs|final_lr)
    |trainer\.(fast_dev_run|limit_train_batches|limit_val_batches|gradient_clip_val
        |gradient_clip_algorithm|callbacks)""",
    re.VERBOSE,
)
# The options that `_arm_name` reads.
_POLICY = re.compile(
    r"model\.policy(\.(before|after|inside|outside))?(\.(eps|scope|epoch|restart|blocks|kinds))?"
)
_SHARED = {
    "model.init": "default",
    "data.augment.crop_padding": 4,
    "data.augment.crop_ratio": [3 / 4, 4 / 3],
    "data.augment.flip": True,
    "trainer.max_steps": -1,
    "trainer.check_val_every_n_epoch": 1,
}
_VIT = {
    "model.label_smoothing": 0.1,
    "data.batch_size": 1024,
    "data.augment.randaugment_ops": 9,
    "data.augment.randaugment_magnitude": 5,
    "data.augment.color_jitter": [0.4, 0.4, 0.4, 0.1],
    "data.augment.erase_probability": 0.25,
    "data.augment.mixup": 0.8,
    "data.augment.cutmix": 1.0,
    "optimizer": "AdamW",
    "optimizer.lr": 1e-3,
    "optimizer.betas": [0.9, 0.999],
    "optimizer.eps": 1e-8,
    "optimizer.weight_decay": 1e-4,
    "schedule": "WarmupCosine",
    "schedule.warmup_epochs": 10,
    "trainer.max_epochs": 300,
}
_RESNET = {
    "data.batch_size": 128,
    "data.augment.randaugment_magnitude": 9,  # the default, and unused
    "data.augment.color_jitter": [0, 0, 0, 0],
    "optimizer": "SGD",
    "optimizer.lr": 0.1,
    "optimizer.momentum": 0.9,
    "optimizer.weight_decay": 5e-4,
    "schedule": "MultiStep",
    "schedule.milestones": [80, 120],
    "schedule.decay": 0.2,
    "trainer.max_epochs": 200,
    "trainer.gradient_clip_val": 1.0,
}
_CIFAR = {"data.image_size": 32, "data.augment.crop": "pad", "data.augment.crop_scale": [0.08, 1]}
_DATA: dict[str, dict[str, Any]] = {
    "cifar10": _CIFAR,
    "cifar100": _CIFAR,
    "tiny_imagenet": _CIFAR | {"data.image_size": 64, "data.augment.crop": "resized"},
    "imagenet": _CIFAR | {"data.image_size": 224, "data.augment.crop": "resized"},
}
_SLOWER = {"optimizer.lr": 5e-4, "schedule.final_lr": 5e-5}
_VIT_ON: dict[str, dict[str, Any]] = {
    "tiny_imagenet": _SLOWER | {"data.augment.crop_scale": [0.8, 1]},
    "imagenet": _SLOWER | {"data.batch_size": 4096, "data.augment.randaugment_magnitude": 9},
}
_IMMATERIAL = (
    "seed_everything",
    "model.arch",  # these two and the policy choose the row
    "data.name",
    "data.fingerprint",
    "data.content",
    "data.split_seed",
    "data.val_fraction",
    "trainer.precision",
    "trainer.sync_batchnorm",
    "plan",
)
_PACKAGES = {"optimizer": "torch.optim.", "schedule": "orthores.training."}


def published_scores(comparison: Comparison) -> dict[str, Published]:
    """By `Group.label`, for arms all of whose runs used the paper's recipe on the whole data."""
    rates = defaultdict(set)
    for _, arm in comparison.arms():
        rates[_family(arm.settings)].add(arm.settings.get("optimizer.lr"))
    found = {}
    for group, arm in comparison.arms():
        values = {
            published_score(run.settings, rate_varies=len(rates[_family(arm.settings)]) > 1)
            if run.result.get("data_complete") and run.scores[0].summary == "best5"
            else None
            for run in arm.started
        }
        if len(values) == 1 and (value := values.pop()):
            found[group.label(arm)] = value
    return found


def published_cell(value: Published | None) -> Cell:
    if value is None:
        return ""
    text = f"{value.mean:.2f} ± {value.std:.2f} (Table {value.table})"
    return Value(text, {"mean": value.mean, "std": value.std, "table": value.table})


def published_score(settings: Settings, *, rate_varies: bool = False) -> Published | None:
    """`rate_varies` prefers Table 3, which has its own runs at the rate of Table 2."""
    model, data = _family(settings)
    if model.startswith("resnet") and not _normalises_whole_batch(settings):
        return None
    rows = [row for row in _rows() if (row["model"], row["dataset"]) == (model, data)]
    for row in sorted(rows, key=lambda row: (row["study"] == "learning_rate") != rate_varies):
        name, _, variant = row["arm"].partition(" ")
        recipe = _SHARED | _DATA[data]
        recipe |= _VIT | _VIT_ON.get(data, {}) if model.startswith("vit") else _RESNET
        recipe |= _departures(row["study"], variant)
        if _arm_name(settings) == (_policy_kind(row["study"]), name) and _follows(settings, recipe):
            return Published(int(row["table"]), float(row["top1_mean"]), float(row["top1_std"]))
    return None


@cache
def _rows() -> list[dict[str, str]]:
    text = files("orthores.reports.paper").joinpath("published.csv").read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines()))


def _family(settings: dict[str, Any]) -> tuple[str, str]:
    return str(settings.get("model.arch")), str(settings.get("data.name"))


def _normalises_whole_batch(settings: dict[str, Any]) -> bool:
    """The paper's BatchNorm sees all of it. Under accumulation or unsynchronised, it sees part."""
    ranks = settings.get("plan.world_size", 1) if settings.get("trainer.sync_batchnorm") else 1
    return settings.get("plan.device_batch", 0) * ranks == settings.get("data.batch_size")


def _departures(study: str, variant: str) -> dict[str, Any]:
    value = variant.partition("=")[2]
    if study == "learning_rate":
        return {"optimizer.lr": float(value)}
    departures: dict[str, dict[str, Any]] = {
        "final_norm": {"model.final_norm": True},
        "initialisation": {"model.init": value, "schedule.decay": 0.1},
        "switch_reset": {"trainer.max_epochs": 600},
    }
    return departures.get(study, {})


def _policy_kind(study: str) -> str:
    return study if study in ("switch_reset", "switch_continuous", "layers") else "plain"


def _rule(settings: dict[str, Any], key: str) -> str | None:
    """linear, feature or global, for a rule exactly as the paper runs it."""
    if policy_class(settings, key) == "Linear":
        return "linear"
    if policy_class(settings, key) == "Orthogonal" and settings.get(f"{key}.eps") == 1e-6:
        return settings.get(f"{key}.scope")
    return None


def _arm_name(settings: dict[str, Any]) -> tuple[str, str | None] | None:
    """The kind of study that the policy belongs to, and its name in published.csv."""
    key, policy = "model.policy", policy_class(settings)
    if policy == "Switch":
        timing: Any = settings.get(f"{key}.epoch"), settings.get(f"{key}.restart")
        study = {(300, True): "switch_reset", (150, False): "switch_continuous"}.get(timing, "")
        rules = _rule(settings, f"{key}.before"), _rule(settings, f"{key}.after")
        return study, "-".join({"linear": "L", "feature": "O"}.get(r or "", "?") for r in rules)
    if policy == "PerLayer":
        rules = _rule(settings, f"{key}.inside"), _rule(settings, f"{key}.outside")
        if rules != ("feature", "linear") or settings[f"{key}.kinds"] is not None:
            return None
        listed = settings[f"{key}.blocks"]
        blocks = range(6) if listed is None else sorted({block % 6 for block in listed})
        return "layers", "all" if len(blocks) == 6 else "+".join(map(str, blocks)) or "none"
    return "plain", _rule(settings, key)


def _follows(settings: Settings, recipe: dict[str, Any]) -> bool:
    for key in settings.keys() | recipe.keys():
        value = settings.get(key)
        if key in _PACKAGES:
            value = str(value).removeprefix(_PACKAGES[key])
        if key == "model.final_norm" and value is not None:  # false changes a ViT, true a ResNet
            value = value != settings["model.arch"].startswith("vit")
        if is_under(key, _IMMATERIAL) or _POLICY.fullmatch(key):
            continue
        if key in settings.defaults and key not in recipe:
            continue
        if not (key in recipe or _OFF.fullmatch(key)) or (value or None) != recipe.get(key):
            return False
    return True
