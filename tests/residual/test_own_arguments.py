"""A user's policy gets the arguments that were written, or a refusal."""

import json
from dataclasses import dataclass
from typing import Literal

import pytest

from orthores.errors import InputError
from orthores.policies import Linear, Policy, Stochastic
from orthores.residual.spec import from_spec, reloadable_spec, to_spec
from tests.commands import config_of
from tests.tiny import tiny_model


@dataclass(frozen=True)
class Mine(Policy):
    by_block: dict[int, float] | None = None
    by_site: dict[str, float] | None = None
    rules: dict[str, Policy] | None = None
    bare: dict | None = None
    mode: Literal["soft", "hard"] = "soft"
    limit: float | None = None
    on: bool | None = None
    weights: list[float] | None = None
    size: int | str = 0

    def build(self, site):
        return lambda x, f: x + f


def configured(tmp_path, arguments):
    policy = f"{{class_path: {__name__}.Mine, init_args: {{{arguments}}}}}"
    (tmp_path / "a.yaml").write_text(f"model.policy: {policy}")
    return config_of(f"--config={tmp_path}/a.yaml").policy


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("by_block: {0: 1, -1: 0.5}", Mine(by_block={0: 1.0, -1: 0.5})),
        ("by_site: {blocks.0.attn: 1}", Mine(by_site={"blocks.0.attn": 1.0})),
        (
            "rules: {blocks.0.mlp: Linear, attn: {class_path: Stochastic, p: 0.2}}",
            Mine(rules={"blocks.0.mlp": Linear(), "attn": Stochastic(0.2)}),
        ),
        ("bare: {attn: 1}, limit: null, size: auto", Mine(bare={"attn": 1}, size="auto")),
    ],
)
def test_arguments_survive_a_config_and_an_export(tmp_path, text, expected):
    assert configured(tmp_path, text) == expected
    assert from_spec(json.loads(json.dumps(to_spec(expected)))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mode: hrad", "mode: expected one of soft, hard"),
        ("limit: abc", "limit: expected a number"),
        ("on: flase", "on: expected true or false"),
        ("weights: [1, x]", "weights: expected a number"),
        ("by_block: {first: 1}", "whole numbers as keys"),
        ("bare: {0: 1}", "annotate the option"),
        ("bare: {blocks.0.attn: 1}", "annotate the option"),
    ],
)
def test_mistyped_arguments_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        configured(tmp_path, text)


def test_build_must_return_a_module():
    with pytest.raises(InputError, match=r"must return an nn\.Module"):
        tiny_model("vit_nano", Mine())


def test_a_policy_that_would_not_load_again_is_refused_before_training():
    with pytest.raises(InputError, match="annotate the option"):
        reloadable_spec(Mine(bare={0: 1.0}))
