import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

from orthores import orthogonal_update, split_branch
from orthores.residual.projection import gated_update

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def formula(x, f, dim=-1, eps=1e-6):
    x, f = x.double(), f.double()
    return x + f - x * (x * f).sum(dim, keepdim=True) / ((x * x).sum(dim, keepdim=True) + eps)


def value_and_gradients(update, x, f, **options):
    x, f = x.detach().requires_grad_(), f.detach().requires_grad_()
    y = update(x, f, **options)
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [t.double() for t in (y, *torch.autograd.grad(y, (x, f), weights))]


@st.composite
def streams(draw):
    shape = draw(st.lists(st.integers(2, 5), min_size=1, max_size=4))
    axes = st.integers(0, len(shape) - 1)
    dim = draw(axes | axes.map(lambda a: a - len(shape)) | st.sets(axes, min_size=1).map(tuple))
    random = np.random.default_rng(draw(st.integers(0, 999)))
    x, f = (
        torch.tensor(random.normal(size=shape) * 10.0 ** draw(st.integers(-2, 2))) for _ in "xf"
    )
    return x, f, dim


@given(streams(), st.sampled_from([1e-8, 1e-6, 1e-3]))
def test_what_is_left_along_the_stream_is_the_eps_term(case, eps):
    x, f, dim = case
    added = orthogonal_update(x, f, dim, eps) - x
    expected = (x * f).sum(dim) * eps / ((x * x).sum(dim) + eps)
    torch.testing.assert_close((x * added).sum(dim), expected, rtol=1e-6, atol=1e-10)


@given(streams())
def test_pythagoras_holds_at_zero_eps(case):
    x, f, dim = case
    parallel, perpendicular = split_branch(x, f, dim, eps=0)
    torch.testing.assert_close(parallel + perpendicular, f)
    squares = orthogonal_update(x, f, dim, eps=0).square().sum(dim)
    torch.testing.assert_close(squares, x.square().sum(dim) + perpendicular.square().sum(dim))


@given(streams())
def test_values_and_gradients_match_autograd_on_the_formula(case):
    x, f, dim = case
    ours = value_and_gradients(orthogonal_update, x, f, dim=dim)
    torch.testing.assert_close(ours, value_and_gradients(formula, x, f, dim=dim))


def test_the_identity_path_survives_in_the_jacobian():
    x, f = torch.randn(2, 6, dtype=torch.double)
    jacobian = torch.autograd.functional.jacobian
    of_perpendicular = jacobian(lambda x: formula(x, f) - x, x)
    for ours in (
        jacobian(lambda x: orthogonal_update(x, f), x),
        torch.func.jacrev(orthogonal_update)(x, f),
        torch.func.jacfwd(orthogonal_update)(x, f),
    ):
        torch.testing.assert_close(ours, torch.eye(6) + of_perpendicular)


@pytest.mark.parametrize("keep_output", [False, True])
@pytest.mark.parametrize("gate", [None, torch.tensor(False), torch.tensor(0.3)])
@pytest.mark.parametrize("dim", [-1, (1, 2)])
def test_first_and_second_derivatives(dim, gate, keep_output):
    inputs = [torch.randn(2, 3, 3, dtype=torch.double, requires_grad=True) for _ in "xf"]

    def update(x, f):
        return gated_update(x, f, dim, 1e-2, gate, keep_output=keep_output)

    assert gradcheck(update, inputs, check_batched_grad=True)
    assert gradgradcheck(update, inputs)


@pytest.mark.parametrize("dim", [1, (1, 2, 3)])
def test_any_memory_layout(dim):
    x = torch.randn(2, 6, 3, 4).to(memory_format=torch.channels_last)
    for f in torch.randn(2, 6, 4, 3).transpose(2, 3), torch.randn(1, 6, 1, 1).expand_as(x):
        ours = value_and_gradients(orthogonal_update, x, f, dim=dim)
        expected = value_and_gradients(formula, x, f, dim=dim)
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("eps", [0, 1e-6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_zero_stream_passes_the_branch(dtype, eps):
    x, f = torch.zeros(3, 8, dtype=dtype), torch.randn(3, 8).to(dtype)
    y, *gradients = value_and_gradients(orthogonal_update, x, f, eps=eps)
    assert torch.equal(y, f.double())
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("wide_stream", [False, True])
def test_a_large_half_precision_stream_is_still_projected(device, dtype, error, wide_stream):
    x = (12 + torch.randn(4, 768)).to(device, torch.float32 if wide_stream else dtype)
    f = (3 + torch.randn(4, 768)).to(device, dtype)
    with torch.autocast(device, dtype):
        assert orthogonal_update(x, f).dtype == x.dtype
        ours = value_and_gradients(orthogonal_update, x, f)
    torch.testing.assert_close(ours, value_and_gradients(formula, x, f), rtol=error, atol=error)


def test_the_caller_may_change_the_result_in_place():
    x, f = torch.randn(2, 4, 8, dtype=torch.double)
    ours = value_and_gradients(lambda x, f: orthogonal_update(x, f).relu_(), x, f)
    torch.testing.assert_close(ours, value_and_gradients(lambda x, f: formula(x, f).relu(), x, f))


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_to_one_graph(device):
    x, f = torch.randn(2, 4, 32, device=device)
    ours = value_and_gradients(torch.compile(orthogonal_update, fullgraph=True), x, f)
    torch.testing.assert_close(ours, value_and_gradients(formula, x, f), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (torch.ones(1, 4), {}, r"shape \(2, 4\).*shape \(1, 4\)"),
        (torch.ones(2, 4), {"eps": -1e-6}, "eps must be"),
        (torch.ones(2, 4), {"eps": float("nan")}, "eps must be"),
        (torch.ones(2, 4), {"dim": ()}, "names no axis"),
        (torch.ones(2, 4, dtype=torch.long), {}, "floating point"),
    ],
)
def test_bad_arguments(f, options, message):
    with pytest.raises(ValueError, match=message):
        orthogonal_update(torch.ones(2, 4), f, **options)


def test_the_update_and_the_policies_import_no_lightning():
    code = (
        "import sys, orthores, orthores.policies; orthores.orthogonal_update; "
        "sys.exit(any('lightning' in name for name in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
