"""`init_from`: a new run that starts from a checkpoint's weights."""

from typing import Any

from torch import Tensor, nn

from orthores.data.base import DataModule
from orthores.errors import InputError
from orthores.models.factory import attention_heads, output_layers
from orthores.models.weights import resampled
from orthores.residual.rules.basic import Linear
from orthores.residual.site import advance, find_sites, policy_parameters
from orthores.residual.spec import is_same_policy
from orthores.retrofitting.pretrained import warn_if_function_changes
from orthores.storage.checkpoint import Checkpoint
from orthores.storage.files import sha256_of
from orthores.training.task import Task


def warm_start(task: Task, data: DataModule, checkpoint: Checkpoint) -> dict[str, Any]:
    """Load what fits, and return a report of what was not loaded and why."""
    path, net = checkpoint.path, task.net
    own, rules = net.state_dict(), policy_parameters(net)
    fitted = _for_other_image_size(checkpoint, net)
    weights = checkpoint.weights | fitted
    in_head = {parameter for layer in output_layers(net) for parameter in layer.parameters()}
    head = {name for name, parameter in net.named_parameters() if parameter in in_head}
    same_policy = is_same_policy(task.policy, checkpoint.policy)

    def obstacle(name: str) -> str | None:
        if name not in weights:
            return "not in the checkpoint"
        if name in head and not data.has_same_targets(checkpoint.memory):
            return "the classes differ"
        if name in rules and not same_policy:
            return "the policy differs"  # an `alpha` means something else under another rule
        if weights[name].shape != own[name].shape:
            return f"shape {list(weights[name].shape)}, not {list(own[name].shape)}"
        return None

    fresh = {name: reason for name in own if (reason := obstacle(name))}
    backbone = own.keys() - head - rules.keys()
    other_heads = attention_heads(checkpoint.architecture or net.architecture) != attention_heads(
        net.architecture
    )
    if len(backbone & fresh.keys()) > len(backbone) / 2 or other_heads:
        raise InputError(
            f"{path} holds {checkpoint.architecture}, whose weights do not fit {net.architecture}"
        )
    loaded = own | {name: weights[name] for name in own.keys() - fresh.keys()}
    first_names: dict[nn.Parameter, str] = {}
    for name, parameter in net.named_parameters(remove_duplicate=False):
        twin = first_names.setdefault(parameter, name)
        if (
            twin != name
            and not fresh.keys() & {name, twin}
            and not loaded[name].equal(loaded[twin])
        ):
            raise InputError(f"this network ties {name} to {twin}, but they differ in {path}")
    for target in [module for module in task.modules() if _is_copy(module, net)]:
        target.load_state_dict(loaded)
    data.recall(checkpoint.memory)
    advance(net, step=0, seed=task.seed)  # a Switch starts again on its first side
    # A rule that runs the branch itself cannot be tried on x and f alone.
    takes_x_and_f = not any(site.runs_branch for site in find_sites(net))
    if takes_x_and_f and is_same_policy(Linear(), checkpoint.policy):
        warn_if_function_changes(net, str(path))
    return {
        "path": str(path),
        "sha256": sha256_of(path),
        "step": checkpoint.step,
        "loaded": len(own) - len(fresh),
        "resampled": sorted(fitted),
        "not_loaded": fresh
        | dict.fromkeys(sorted(weights.keys() - own.keys()), "not in the model"),
    }


def _for_other_image_size(checkpoint: Checkpoint, net: Any) -> dict[str, Tensor]:
    """The position and patch embeddings, resampled. Fresh ones would undo the pretraining."""
    sizes = {one.get("image_size") for one in (checkpoint.architecture or {}, net.architecture)}
    if len(sizes - {None}) < 2:
        return {}
    own, stored = net.state_dict(), checkpoint.weights
    unlike = [name for name in own if name in stored and stored[name].shape != own[name].shape]
    fitted = {name: resampled(name, stored[name], own[name].shape) for name in unlike}
    return {name: weight for name, weight in fitted.items() if weight.shape == own[name].shape}


def _is_copy(module: nn.Module, net: nn.Module) -> bool:
    """Or the network itself. A task's running average must start from the same weights."""
    if module is net or type(module) is not type(net):
        return module is net
    ours, theirs = net.state_dict(), module.state_dict()
    return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
