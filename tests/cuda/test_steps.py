"""On the stand-in for CUDA, a real run's steps mix no devices and never wait."""

import dataclasses
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import distributed

import orthores
from orthores.runs import fit as fitting
from orthores.runs import ranks
from orthores.runs.experiment import build_experiment
from orthores.runs.sync_batch_norm import BatchNormSync
from orthores.training import ImageClassifier
from tests.commands import ROOT, config_of, flags
from tests.cuda.stand_in import CUDA, move_to_stand_in, stand_in
from tests.tiny import ALL_OVERLAYS, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RECIPES = sorted(path.stem for path in (ROOT / "configs/recipes").glob("*.yaml"))
MAX_AUGMENTATION_OPERATIONS = 500
# Each recipe keeps its augmentation, optimizer and schedule, on a bundled set and a tiny network.
SMALL = {
    "vit": {"model.width": 16, "model.depth": 1, "model.heads": 2, "model.patch_size": 4},
    "resnetv2": {"model.arch": "resnetv2_18", "model.width": 4, "model.depth": [1]},
    "finetune": {"model.arch": "timm/test_resnet", "model.pretrained": False},
    "gpt": {"model.width": 16, "model.depth": 1, "model.heads": 4},
}
DIGITS = {"data.name": "digits", "data.image_size": 16}
TEXT = {"data.name": "python_docs", "data.context": 16, "data.val_tokens": 64}


class OnStandIn(SingleDeviceStrategy):
    """Without DDP's wrapper, which needs real gradients."""

    def __init__(self, world_size):
        super().__init__(CUDA)
        self.world_size = world_size

    def model_to_device(self):
        model = move_to_stand_in(self.model)
        model._device = CUDA
        if self.world_size > 1:
            BatchNormSync().apply(model)

    def teardown(self):
        pass


class Seen(Exception):
    pass


class WatchSecondStep(Callback):
    """From the end of the first step to the start of the third. The first makes what is kept."""

    device = None

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == 2:
            raise Seen(list(self.device.waits), list(self.device.collectives))

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index + 1 == trainer.accumulate_grad_batches:
            self.device.forget()


def experiment_of(recipe, changes=None):
    family = next(name for name in SMALL if recipe.startswith(name))
    options = SMALL[family] | (TEXT if family == "gpt" else DIGITS)
    options |= {"data.batch_size": 16, "data.max_device_batch": 16, "model.compile": False}
    options |= {
        "trainer.accelerator": "cpu",
        "trainer.precision": "32-true",
        "trainer.callbacks": f"{__name__}.WatchSecondStep",
        "trainer.logger": False,
        "stream.enabled": False,
    }
    args = [f"--config={ROOT}/configs/recipes/{recipe}.yaml", *flags(options | (changes or {}))]
    return build_experiment(config_of(*args))


def second_step(experiment, folder, precision="bf16-mixed", world_size=1):
    """The waits and the collectives of `fit`."""
    with stand_in() as device:
        scaler = torch.amp.GradScaler("cuda") if precision == "16-mixed" else None
        options = {
            "accelerator": CPUAccelerator(),
            "strategy": OnStandIn(world_size),
            "devices": 1,
            "num_nodes": 1,
            "plugins": [MixedPrecision(precision, "cuda", scaler)],
        }
        hardware = dataclasses.replace(
            experiment.hardware, device=CUDA, precision=None, trainer_options=options
        )
        config = dataclasses.replace(experiment.config, run_dir=str(folder))
        experiment = dataclasses.replace(experiment, config=config, hardware=hardware)
        experiment.data.plan = dataclasses.replace(experiment.plan, world_size=world_size)
        with (
            mock.patch.object(CPUAccelerator, "setup_device"),
            mock.patch.object(fitting, "build_experiment", return_value=experiment),
            mock.patch.object(WatchSecondStep, "device", device),
            pytest.raises(Seen) as seen,
        ):
            orthores.fit(config)
    return seen.value.args


@pytest.fixture(autouse=True)
def _restore_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipes_step_never_waits(recipe, tmp_path):
    assert second_step(experiment_of(recipe), tmp_path) == ([], [])
    assert torch.backends.cudnn.benchmark


@pytest.mark.parametrize("recipe", ["resnetv2_cifar10", "vit_cifar10"])
def test_float16_and_accumulation_never_wait(recipe, tmp_path):
    experiment = experiment_of(recipe, {"data.max_device_batch": 8})
    assert second_step(experiment, tmp_path, "16-mixed") == ([], [])


def test_the_stream_probe_mixes_no_devices(tmp_path):
    experiment = experiment_of("resnetv2_cifar10", {"stream.enabled": True})
    assert second_step(experiment, tmp_path) == ([], [])
    assert "x_norm" in (tmp_path / "stream.csv").read_text()


def test_several_ranks_agree_on_the_hosts_and_share_batch_norm_without_waiting(tmp_path):
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    experiment = experiment_of("resnetv2_cifar10")
    distributed.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=2)
    try:
        with mock.patch.object(ranks.distributed, "new_group", return_value=None) as new_group:
            waits, collectives = second_step(experiment, tmp_path, world_size=2)
    finally:
        distributed.destroy_process_group()
    new_group.assert_called_once_with(backend="gloo")
    # The stop flags after both steps, and each of three BatchNorms forwards and backwards.
    assert (waits, collectives) == ([], ["host", *["device"] * 6, "host"])


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name.startswith("vit")])
def test_the_augmentation_takes_few_operations(recipe):
    data = experiment_of(recipe, {"data.batch_size": 256, "data.max_device_batch": 256}).data
    batch = next(iter(data.train_dataloader()))
    with stand_in() as device:
        data.on_after_batch_transfer(data.transfer_batch_to_device(batch, CUDA, 0), 0)
        assert 0 < len(device.operations) <= MAX_AUGMENTATION_OPERATIONS


@pytest.mark.parametrize("name", ALL_OVERLAYS)
def test_a_rule_never_waits(name):
    net = tiny_model("vit_nano", ALL_OVERLAYS[name])
    with stand_in() as device:
        move_to_stand_in(net)
        for time in 0, 10**6:  # before and after any switch
            inputs = torch.empty(4, 3, 8, 8, device=CUDA)
            device.forget()
            orthores.advance(net, step=time, epoch=time, total_steps=10**6 + 1, steps_per_epoch=1)
            with torch.autocast("cuda", torch.bfloat16):
                loss = net(inputs).float().square().mean()
            loss.backward()
            assert device.waits == []
        assert net.head.weight.grad.is_cuda and next(net.parameters()).grad.is_cuda


WAITS = {
    "reading a value": lambda loss: loss * loss.item(),
    "a download": lambda loss: loss + loss.detach().cpu(),
    "a blocking upload": lambda loss: loss * torch.tensor(2.0, device=loss.device),
    "an index on the host": lambda loss: loss.expand(2)[torch.tensor([0])].sum(),
    "a mask as an index": lambda loss: loss.expand(2)[loss.expand(2) > 0].sum(),
}


def test_planted_waits_are_caught(tmp_path, monkeypatch):
    loss = ImageClassifier.loss

    def waiting(task, batch):
        value = loss(task, batch)
        return sum(mistake(value) for mistake in WAITS.values())

    monkeypatch.setattr(ImageClassifier, "loss", waiting)
    waits, _ = second_step(experiment_of("resnetv2_cifar10"), tmp_path)
    assert {wait.partition(" at ")[0] for wait in waits} == WAITS.keys()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(4),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: x.gather(0, torch.zeros(2, dtype=torch.long)),
    ],
)
def test_planted_mixtures_of_devices_are_caught(mistake):
    with stand_in(), pytest.raises(RuntimeError, match="device"):
        mistake(torch.empty(4, device=CUDA))
