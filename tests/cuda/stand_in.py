"""A stand-in for a CUDA device, which notes each operation on it and each wait for it.

Tensors on the CPU are real. Those on "cuda" are torch's fake tensors: they have shapes and no
values, and they refuse to mix with the CPU's. It leans on private parts of torch's CUDA build.
"""

import traceback
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten
_LAUNCH_NOTHING = ("empty", "new_empty", "detach", "lift_fresh", "_unsafe_view", "record_stream")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_SIZE_FROM_VALUES = ("nonzero", "masked_select", "unique", "_unique2", "bincount", "equal")


class Device(TorchDispatchMode):
    def __init__(self):
        from torch._subclasses.fake_tensor import FakeTensorMode

        class WithoutDriver(FakeTensorMode):
            avoid_device_init = True

        super().__init__()
        self._fakes = WithoutDriver(allow_non_fake_inputs=True)
        self.own_generators = []
        self.operations, self.waits, self.collectives = [], [], []

    def forget(self):
        self.operations, self.waits, self.collectives = [], [], []

    def _wait(self, cause):
        frames = [f for f in traceback.extract_stack() if "/torch/" not in f.filename]
        caller = next(f for f in reversed(frames) if f.filename != __file__)
        self.waits.append(f"{cause} at {caller.filename}:{caller.lineno}")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if name in ("_pin_memory", "is_pinned"):
            return args[0].clone() if name == "_pin_memory" else False
        tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        from_device = any(tensor.is_cuda for tensor in tensors)
        target = kwargs.get("device")
        to_device = from_device if target is None else torch.device(target).type == "cuda"
        if generator := kwargs.get("generator"):
            own = any(generator._cdata == made._cdata for made in self.own_generators)
            if own != to_device:
                raise RuntimeError(f"{name} was given a generator of another device")
        if func.namespace == "c10d":
            self.collectives.append("device" if from_device else "host")
        if not (from_device or to_device):
            return func(*args, **kwargs)

        if name == "_local_scalar_dense":
            self._wait("reading a value")
            return 0.0 if args[0].is_floating_point() else 1  # no overflow, and all is well
        if name == "copy_" and not args[0].is_cuda:
            self._wait("a download")
            return args[0].fill_(1)
        if not to_device:
            self._wait("a download")
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if name == "_to_copy" and not from_device and not kwargs.get("non_blocking"):
            self._wait("a blocking upload")
        if name == "copy_" and not args[1].is_cuda and not (args[2:] and args[2]):
            self._wait("a blocking upload")
        if name in _SIZE_FROM_VALUES:
            raise RuntimeError(f"{name} waits for the device")
        if name in _INDEXING:
            indices = [index for index in args[1] if index is not None]
            if not all(index.is_cuda for index in indices):
                self._wait("an index on the host")
            elif any(index.dtype == torch.bool for index in indices):
                self._wait("a mask as an index")
                with self._fakes:  # as if every entry were true
                    return args[0].flatten(0, indices[0].ndim - 1) if name == "index" else args[0]
        if not (func.is_view or name.startswith(_LAUNCH_NOTHING)):
            self.operations.append(name)
        if name.startswith("_fused_") and name.endswith("_"):  # not all have a shape function
            assert all(tensor.is_cuda for tensor in tensors), f"{name} mixes devices"
            return None
        with self._fakes:
            return func(*args, **kwargs)


def _backward(loss, *args, **kwargs):
    """torch's engine asks the driver for a stream, so this walks the graph by itself."""
    waiting, nodes = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions if earlier]
    incoming = defaultdict(dict, {loss.grad_fn: {0: torch.ones_like(loss)}})
    leaves = {node for node in nodes if hasattr(node, "variable")}
    with torch.no_grad():
        for node in sorted(nodes - leaves, key=lambda node: -node._sequence_nr()):
            for (earlier, slot), gradient in _through(node, incoming.pop(node, {})):
                form = earlier._input_metadata[slot]
                gradient = gradient.sum_to_size(form.shape).to(form.dtype)
                known = incoming[earlier].get(slot)
                incoming[earlier][slot] = gradient if known is None else known + gradient
        for node in leaves & incoming.keys():
            leaf, gradient = node.variable, incoming[node][0]
            leaf.grad = gradient.contiguous() if leaf.grad is None else leaf.grad + gradient


def _through(node, given):
    """Each earlier node's share of the gradients that reached `node`."""
    forms, edges = node._input_metadata, node.next_functions
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        zeros = (torch.zeros(form.shape, dtype=form.dtype, device=CUDA) for form in forms)
        results = node.apply(*(given.get(slot, zero) for slot, zero in enumerate(zeros)))
        results = results if isinstance(results, tuple) else (results,)
        results = [r for r, needed in zip(results, node.needs_input_grad, strict=False) if needed]
        edges = [edge for edge in edges if edge[0]]
    else:
        results = node(*map(given.get, range(len(forms))))
        results = results if isinstance(results, tuple) else (results,)
    return [(e, r) for e, r in zip(edges, results, strict=True) if e[0] and r is not None]


@contextmanager
def _installed():
    device, make_generator = Device(), torch.Generator

    class Generator(make_generator):
        def __new__(cls, device="cpu", made=device.own_generators):
            generator = make_generator()
            if torch.device(device).type == "cuda":
                made.append(generator)
            return generator

    answers = {
        "_lazy_init": None,
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "current_device": 0,
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(uuid="stand-in"),
        "get_device_name": "a stand-in",
        "get_rng_state": None,
        "get_rng_state_all": [],
        "set_rng_state": None,
        "set_rng_state_all": None,
        "manual_seed": None,
        "max_memory_allocated": 0,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(f"torch.cuda.{name}", lambda *a, x=answer, **k: x))
        stack.enter_context(mock.patch("torch._subclasses.fake_tensor.init_gpu_context"))
        stack.enter_context(mock.patch("torch.Generator", Generator))
        stack.enter_context(mock.patch("torch.Tensor.backward", _backward))
        torch._C._ensureCUDADeviceGuardSet()
        # So that torch.tensor(..., device="cuda") is seen as the upload that it is.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        yield stack.enter_context(device)


@cache
def _obstacle():
    if torch.version.cuda is None:
        return "the stand-in needs a CUDA build of torch"
    try:
        with _installed():
            weight = torch.ones(2, device=CUDA).requires_grad_()
            weight[:1].square().sum().backward()
    except Exception as error:
        return f"the stand-in does not work with torch {torch.__version__}: {error!r}"
    return None


def stand_in():
    """A context that gives the `Device`. Skips the test where there can be none."""
    if obstacle := _obstacle():
        pytest.skip(obstacle)
    return _installed()


def move_to_stand_in(module):
    """`module.to` would try to keep each parameter, which cannot become a fake tensor."""
    moved = {}
    for part in module.modules():
        for name, old in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            new = torch.nn.Parameter(old.detach().to(CUDA), old.requires_grad)
            setattr(part, name, moved.setdefault(old, new))
        for name, buffer in list(part.named_buffers(recurse=False)):
            setattr(part, name, buffer.to(CUDA))
    return module
