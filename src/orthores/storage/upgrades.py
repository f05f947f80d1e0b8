"""What earlier releases stored, in today's form. Each reader of a file passes it through here.

Format 1 of runs, checkpoints and sweeps gained keys over three releases, so there a missing key
gets the value that its absence meant. The first release wrote no checksums, and no record beside
a table. A reader checks what is there.
"""

import ast
from collections.abc import Mapping
from typing import Any

from orthores.storage.files import checksum

RUN_VERSION, CHECKPOINT_VERSION, SWEEP_VERSION, EXPORT_VERSION = 2, 3, 2, 2

# Configs and settings held these for every image network, even for one without such an option.
_PLACEHOLDERS: dict[str, Any] = {
    **dict.fromkeys(("model.patch_size", "model.width", "model.depth", "model.heads")),
    **dict.fromkeys(("model.stem", "model.final_norm")),
    "model.drop_path": 0.0,
    "model.init": "default",
    "model.checkpointing": False,
    "model.pretrained": False,
}
_PERI_NORM = "orthores.policies.PeriNorm"
_BRANCH_NORM = "orthores.residual.rules.peri_norm.BranchNorm"


# The options under which a run's data is read as it was then.
_AS_READ: dict[str, dict[str, Any]] = {
    "digits": {"root": None},
    "folder": {"exact_labels": True},
    "text": {"encoding": "utf-8:replace"},
}


def is_placeholder(key: str, value: Any) -> bool:
    """Whether this value in a stored config only says that the option was not set."""
    return key in _PLACEHOLDERS and value == _PLACEHOLDERS[key]


def with_todays_options(stored: Any) -> Any:
    """Format 1 had the GPT's `xavier`, and a PeriNorm that normed the embedding only on request.

    Each may be anywhere in `stored`, nested or under dotted keys.
    """
    if isinstance(stored, list):
        return [with_todays_options(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    today = {key: with_todays_options(value) for key, value in stored.items()}
    for key, value in stored.items():
        if isinstance(value, str) and value == _PERI_NORM:
            if key == "class_path":
                norms_embedding = today.get("init_args", {}).pop("norm_embedding", None)
            else:
                norms_embedding = today.pop(f"{key}.norm_embedding", None)
            today[key] = _PERI_NORM if norms_embedding else _BRANCH_NORM
    for prefix in "", "model.":
        is_gpt = str(today.get(f"{prefix}arch")).startswith(("gpt_", "orthores."))
        if is_gpt and today.pop(f"{prefix}xavier", None):
            today[f"{prefix}init"] = "xavier"
    return today


def upgraded_result(result: Mapping[str, Any]) -> dict[str, Any]:
    if result["format_version"] > 1:
        return dict(result)
    # Every run of the first release classified images.
    accuracy = {"mode": "max", "decimals": 2}
    scores = [{"name": f"acc{k}", "label": f"top-{k} (%)", **accuracy} for k in (1, 5)]
    absent = {"scores": [*scores, {"name": "loss", "mode": "min"}], "unit": "images", "files": {}}
    upgraded = with_todays_options(_with_origin(absent | {**result}))
    if isinstance(upgraded["scores"], list):
        upgraded["scores"] = [_without_old_summary(score) for score in upgraded["scores"]]
    # The second release put the tokenizer's digest after the fingerprint of the tokens.
    tokenizer = str(upgraded.get("settings", {}).get("data.fingerprint")).partition("-")[2]
    if upgraded["unit"] == "tokens" and tokenizer:
        upgraded["basis"] = {"tokenizer": tokenizer} | upgraded["basis"]
    return upgraded | {"format_version": RUN_VERSION}


def upgraded_checkpoint(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's `orthores` entry. Format 2 was format 1 with shards."""
    if entry["format_version"] > 2:
        return dict(entry)
    absent: dict[str, Any] = {
        **dict.fromkeys(["classes", "preprocessing", "training_split", "example_input"]),
        **dict.fromkeys(["peak_memory_bytes", "wandb_id", "witness"]),
        **{key: {} for key in ("data", "log_checksums", "logged")},
    }
    upgraded = with_todays_options(_with_origin(absent | {**entry}))
    # The second release read text with no start token, and with other seams and files.
    memory = upgraded["data"] = dict(upgraded["data"])
    upgraded["has_outdated_tokens"] = "trained_on" in memory and memory.pop("reading", 1) == 1
    if "config" in upgraded:
        data = upgraded["config"]["data"]
        upgraded["config"] = upgraded["config"] | {"data": data | _AS_READ.get(data["name"], {})}
    return upgraded | {"format_version": CHECKPOINT_VERSION}


def upgraded_export(description: Mapping[str, Any]) -> dict[str, Any]:
    if description["format_version"] > 1:
        return dict(description)
    return {"data_memory": None, "witness": None, "own_code": {}} | with_todays_options(description)


def upgraded_sweep(content: Mapping[str, Any]) -> dict[str, Any]:
    if content["format_version"] > 1:
        return dict(content)

    def with_runs(holder: Any) -> Any:
        if not (isinstance(holder, dict) and isinstance(holder.get("runs"), list)):
            return holder  # the reader names the damage
        return holder | {"runs": [_with_settings(entry) for entry in holder["runs"]]}

    tuning = [with_runs(arm) for arm in content.get("tuning", [])]
    return with_todays_options(with_runs({"seeds": None, **content, "tuning": tuning}))


def digest_of_syntax(tree: ast.Module) -> str:
    """How the first two releases, which stored no source, knew a file in `own_code`."""
    return checksum(ast.unparse(tree).encode())[:8]


def _without_old_summary(score: Any) -> Any:
    """The default was the best validation, or the five best for a classifier's accuracies."""
    if not isinstance(score, dict):
        return score
    default = "best5" if score.get("name") in ("acc1", "acc5") else "best"
    return score | {"summary": "last"} if score.get("summary") == default else score


def _with_origin(stored: Mapping[str, Any]) -> dict[str, Any]:
    code = {"own_code": {}, "sources": [None], "accepted_sources": []}
    absent = {**code, "input_files": {}, "basis": {}, "changes": [], "init_from": None}
    upgraded = _with_settings(absent | {**stored})
    start = upgraded["init_from"]
    if isinstance(start, dict) and "path" in start:
        upgraded["input_files"] = upgraded["input_files"] | {start["path"]: start["sha256"][:16]}
    return upgraded


def _with_settings(stored: Any) -> Any:
    """`settings` used to leave out what `defaults` has, and null or false stood for not set."""
    if not (isinstance(stored, dict) and isinstance(stored.get("settings"), dict)):
        return stored
    settings, defaults = {}, dict(stored.get("defaults", {}))
    for key, value in stored["settings"].items():
        if value is None and key in _PLACEHOLDERS:
            continue
        settings[key] = value
        is_off = value is False and key.startswith(("optimizer.", "trainer."))
        if value is None or is_off or is_placeholder(key, value):
            defaults[key] = value
    return stored | {"settings": defaults | settings, "defaults": defaults}
