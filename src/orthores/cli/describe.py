"""`describe`: what a config would train, without training or downloading data."""

from orthores.cli.fit import read_words, shown_if_asked
from orthores.errors import InputError, one_line
from orthores.models.cost import gamma
from orthores.residual.site import find_sites, policy_parameters, site_rules
from orthores.runs.configuring import read_config
from orthores.runs.experiment import Experiment, build_experiment
from orthores.runs.memory import estimate_memory
from orthores.training.optimization import describe_groups
from orthores.training.task import PASSES, example_flops


def main(args: list[str]) -> int:
    config = shown_if_asked(read_config(read_words("describe", args)), args)
    published = getattr(config.data.constructor, "is_published", False)
    open_data = not published or config.data.options.get("root") is not None
    experiment = build_experiment(config.without_downloads(), open_data=open_data, weights=False)
    task, plan, length, summary = (
        experiment.task,
        experiment.plan,
        experiment.length,
        experiment.summary,
    )
    net = task.net
    learned = sum(parameter.numel() for parameter in policy_parameters(net).values())
    facts = [f"{name} {value}" for name, value in summary.facts.items()]
    sizes = [f"{count:,} {split}" for split, count in summary.sizes.items()]
    better = {"min": "lower", "max": "higher"}
    rows = {
        "model": f"{experiment.label['arch']} under {experiment.label['policy']}",
        "data": ", ".join(
            [config.data.name, *facts, *(sizes if open_data else ["at its published size"])]
        ),
        "task": f"{type(task).__name__}, judged by {task.scores[0].label} "
        f"({better[task.scores[0].mode]} is better)",
        "parameters": f"{sum(p.numel() for p in net.parameters()):,} ({learned} in the policy)",
        "FLOPs": _flops(experiment),
        "gamma": f"{gamma(net):.2f} (width per block)",
        "batch": f"{plan.global_batch} = {plan.world_size} devices x {plan.device_batch} examples "
        f"x {plan.accumulation} passes, in {experiment.hardware.precision}",
        "steps": f"{length.steps:,} in {length.epochs} epochs of {length.steps_per_epoch:,}",
        **({"budget": summary.notes[-1]} if config.budget.given else {}),
        "groups": f"\n{'':<12}".join(describe_groups(task.build_optimizer())),
        "memory": _memory(experiment),  # last, as it takes the weights away
        "sites": str(len(find_sites(net))),
    }
    for name, text in rows.items():
        print(f"{name:<12}{text}")
    rules = site_rules(net)
    for site in find_sites(net):
        print(f"  {site.info.name:<16} width {site.info.width:<5} {rules[site.info.name]}")
    return 0


def _flops(experiment: Experiment) -> str:
    try:
        flops = example_flops(experiment.task, experiment.summary.example_batch)
    except InputError as error:
        return f"cannot be counted: {error}"
    own, linear = (flops["branches"] + flops[part] for part in ("rule", "linear"))
    examples = experiment.length.steps * experiment.plan.global_batch
    return (
        f"{own:,} an example forward, and {PASSES * own * examples:.3g} for the whole training\n"
        f"{'':<12}{linear:,} an example under the linear rule; the orthogonal rule at every site "
        f"adds {flops['orthogonal']:,} ({flops['orthogonal'] / linear:.2%})"
    )


def _memory(experiment: Experiment) -> str:
    try:
        parts = estimate_memory(experiment)
    except Exception as error:  # such as a network whose steps depend on its values
        return f"cannot be estimated: {one_line(error)}"
    total = sum(parts.values())
    unit, size = ("GiB", 2**30) if total >= 2**30 else ("MiB", 2**20)
    shares = ", ".join(f"{part / size:.2f} for {name}" for name, part in parts.items())
    return f"about {total / size:.2f} {unit} a rank: {shares}"
