"""Run folders with known contents."""

import json
from dataclasses import asdict

import numpy as np

STEPS = np.arange(0, 1001, 20)


def vit_sites(blocks):
    return [f"blocks.{block}.{kind}" for block in range(blocks) for kind in ("attn", "mlp")]


def write_run(
    folder, policy="Linear", seed=0, score=50.0, *, status="done", settings=(), sites=(), peak=200
):
    """The stream norm is 1 + t exp(1 - t) with t = step / peak; without a peak it is flat."""
    defaults = getattr(settings, "defaults", {})
    settings = {
        "seed_everything": seed,
        "model.arch": "vit_nano",
        "data.name": "digits",
        "model.policy": f"orthores.policies.{policy.partition('(')[0]}",
        "optimizer.lr": 1e-3,
        "trainer.max_epochs": 2,
    } | dict(settings)
    label = {"arch": settings["model.arch"], "data": settings["data.name"], "policy": policy}
    result = {
        "format_version": 1,
        "status": status,
        "error": "the loss is nan" if status == "diverged" else None,
        "label": label | {"seed": seed},
        "steps": 1000,
        "val_acc1": score,
        "val_acc1_best5": score + 0.5 + seed,
        "val_acc1_best": score + 1,
        "val_loss_best": 1.0,
        "seconds": 10.0,
        "images_per_second": 100.0 + seed,
        "data_complete": True,
        "settings": settings,
        "defaults": defaults,
    }
    folder.mkdir(parents=True)
    (folder / "result.json").write_text(json.dumps(result))
    metrics = [f"{step},train/loss,{2 - step / 1000}" for step in STEPS[1:]]
    for step in 500, 1000:
        metrics += [
            f"{step},val/acc1,{score * step / 1000}",
            f"{step},progress/seconds,{step / 100}",
        ]
    (folder / "metrics.csv").write_text("\n".join(["step,tag,value", *metrics, ""]))
    stream = ["step,site,statistic,value"]
    for step in STEPS:
        norm = 1 + step / peak * np.exp(1 - step / peak) if peak else 1
        values = {"x_norm_sq": norm, "cos": -step / 4000, "f_par_norm_sq": 0.1, "f_perp_norm_sq": 2}
        stream += [f"{step},{site},{name},{v}" for site in sites for name, v in values.items()]
    (folder / "stream.csv").write_text("\n".join([*stream, ""]))
    return folder


def amend(folder, **entries):
    path = folder / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))
    return folder


def judge_by(folder, values, unit="tokens"):
    """Make it the run of another task. `values` has each score's values at steps 500 and 1000."""
    path = folder / "result.json"
    result = json.loads(path.read_text())
    result = {k: v for k, v in result.items() if not k.startswith(("val_", "images_"))}
    result |= {"scores": list(map(asdict, values)), "unit": unit, f"{unit}_per_second": 5000.0}
    metrics = folder / "metrics.csv"
    lines = [line for line in metrics.read_text().splitlines() if "val/" not in line]
    for score, (early, late) in values.items():
        result |= score.summarise([early, late])
        lines += [f"500,val/{score.name},{early}", f"1000,val/{score.name},{late}"]
    path.write_text(json.dumps(result))
    metrics.write_text("\n".join([*lines, ""]))
    return folder


def write_manifest(root, title, entries, *, varies=("model.policy",)):
    """`entries` are (folder, group, arm, seed); the first arm is the baseline."""
    runs = [
        dict(folder=folder, group=group, arm=arm, seed=seed, overrides=[], settings={})  # noqa: C408
        for folder, group, arm, seed in entries
    ]
    content = {"title": title, "baseline": entries[0][2], "varies": varies, "warnings": []}
    (root / "sweep.json").write_text(json.dumps({"format_version": 1, **content, "runs": runs}))
