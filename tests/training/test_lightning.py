"""The modules and callbacks under a stock Trainer."""

import csv
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import orthores
from orthores.cli import main
from orthores.data import create_datamodule
from orthores.errors import InputError
from orthores.policies import Linear, Orthogonal, PerLayer, Switch
from orthores.training import (
    ImageClassifier,
    MultiStep,
    PolicyClock,
    ResNetClassifier,
    StreamMonitor,
    ViTClassifier,
    WarmupCosine,
)
from orthores.training.scorer import Totals
from tests.tiny import SHAPES, images, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def trainer_in(folder, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return Trainer(default_root_dir=folder, logger=CSVLogger(folder), **quiet, **options)


@pytest.mark.parametrize(
    ("cls", "arch"), [(ViTClassifier, "vit_nano"), (ResNetClassifier, "resnetv2_18")]
)
def test_a_module_built_in_python_keeps_its_policy(tmp_path, cls, arch):
    policy = Switch(before=PerLayer(blocks=[0]), after=Orthogonal("global"), epoch=1)
    options = {"num_classes": 10, "image_size": 8, **SHAPES[arch]}
    module = cls(arch, policy=policy, optimizer=partial(torch.optim.RMSprop, lr=1e-3), **options)
    trainer, path = trainer_in(tmp_path, max_epochs=2), tmp_path / "saved.ckpt"
    trainer.fit(module, create_datamodule(batch_size=16, subset=32, val_subset=10))
    trainer.save_checkpoint(path)

    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0)
    for loaded in cls.load_from_checkpoint(path, weights_only=True), orthores.load(path):
        assert torch.equal(loaded.eval()(images()), module.eval()(images()))
    with pytest.raises(ValueError, match=r"trained under Switch.*this module has Linear"):
        trainer.validate(cls(arch, policy=Linear(), **options), ckpt_path=path, dataloaders=[])


class Mine(LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = tiny_model("vit_nano", Switch(epoch=1))

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.backbone(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_the_callbacks_work_in_a_module_of_your_own(tmp_path):
    module = Mine()
    at_start = orthores.measure_stream(module.backbone, images(16)[:4])
    callbacks = [StreamMonitor(every_n_steps=3), PolicyClock()]
    trainer = trainer_in(tmp_path, max_epochs=2, accumulate_grad_batches=2, callbacks=callbacks)
    trainer.fit(module, DataLoader(TensorDataset(images(16), torch.arange(16) % 5), batch_size=4))

    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        curve = {int(row["step"]): float(row["cos/blocks.1.mlp"]) for row in csv.DictReader(file)}
    at_end = orthores.measure_stream(module.backbone, images(16)[:4])
    assert list(curve) == [0, 3, 4]
    assert [curve[0], curve[4]] == [at["blocks.1.mlp"]["cos"] for at in (at_start, at_end)]
    assert orthores.find_sites(module)[0].progress.epoch == 1


def rates_of(make_scheduler, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler, rates = make_scheduler(optimizer), []
    for _ in range(steps):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return rates


def test_schedules_match_torchs():
    def ours(schedule):
        return [schedule.rate(s, peak=0.1, total_steps=50, steps_per_epoch=10) for s in range(50)]

    warmup = rates_of(partial(lr_scheduler.LinearLR, start_factor=1 / 5, total_iters=4), 5)
    cosine = rates_of(partial(lr_scheduler.CosineAnnealingLR, T_max=45, eta_min=0.01), 45)
    assert ours(WarmupCosine(warmup_epochs=0.5, final_lr=0.01)) == pytest.approx(warmup + cosine)
    stepped = rates_of(partial(lr_scheduler.MultiStepLR, milestones=[20, 30], gamma=0.2), 50)
    assert ours(MultiStep(milestones=[2, 3], decay=0.2)) == pytest.approx(stepped)


def test_accuracy_counts_images_and_not_classes_or_filler():
    logits = torch.tensor([2.0, 1, 0]).expand(6, 3)
    task, totals = ImageClassifier(net=torch.nn.Identity()), Totals()
    totals.add(task.evaluate((logits, torch.tensor([0, 0, 0, 0, 1, -1]))), logits.device)
    loss = -(logits[0].log_softmax(0) @ torch.tensor([0.8, 0.2, 0])).item()
    assert totals.finish() == (pytest.approx({"acc1": 80, "acc5": 100, "loss": loss}), 5)


def test_a_limited_run_under_a_stock_trainer_and_its_checkpoint(tmp_path, capsys):
    options = {"num_classes": 10, **SHAPES["resnetv2_18"]}  # built for 32 px, trained at 8
    module = ResNetClassifier("resnetv2_18", optimizer=torch.optim.AdamW, seed=5, **options)
    trainer, path = trainer_in(tmp_path, max_epochs=3, limit_train_batches=4), tmp_path / "a.ckpt"
    trainer.fit(module, create_datamodule(batch_size=16, subset=80))
    trainer.save_checkpoint(path)
    assert trainer.global_step == 12

    assert main(["validate", f"--ckpt_path={path}", "--data.name=digits"]) == 0
    printed = capsys.readouterr().out.split("val_loss")[1].split()[0]
    assert float(printed) == pytest.approx(module.last_scores["loss"], abs=1e-5)
    resumed = ResNetClassifier("resnetv2_18", **options)
    resumed.on_load_checkpoint(torch.load(path, weights_only=True))
    assert resumed.seed == 5


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Built from NumPy's numbers, which a checkpoint must not pickle."""
    folder, numbers = tmp_path_factory.mktemp("stock"), np.arange(11)
    options = {"num_classes": numbers[10], "seed": numbers[1], "drop_path": np.float64(0.1)}
    module = ViTClassifier(
        "vit_nano", optimizer=torch.optim.AdamW, image_size=8, **SHAPES["vit_nano"] | options
    )
    trainer = trainer_in(folder, max_epochs=1)
    trainer.fit(module, create_datamodule(batch_size=16, subset=400))
    trainer.save_checkpoint(folder / "a.ckpt")
    return folder / "a.ckpt"


def test_a_loaded_module_returns_its_scores_on_the_data_that_it_knows(tmp_path, checkpoint):
    module = ViTClassifier.load_from_checkpoint(checkpoint, weights_only=True)
    (returned,) = trainer_in(tmp_path).validate(module, create_datamodule(), verbose=False)
    assert returned["val/acc1"] == pytest.approx(module.last_scores["acc1"])

    reordered, brighter = create_datamodule(), create_datamodule()
    reordered.use_classes(list("9876543210"))
    brighter.use_normalization([0.5] * 3, [0.5] * 3)
    for data, advice in (reordered, "use_classes"), (brighter, "use_normalization"):
        with pytest.raises(orthores.InputError, match=advice):
            trainer_in(tmp_path).validate(module, data)


def test_a_stock_trainers_checkpoint_knows_its_training_images(checkpoint, capsys):
    trained = create_datamodule(subset=400)
    halved = create_datamodule(holdout=0.5)
    for data in trained, halved:
        data.setup("fit")
    count = len(set(trained._splits["train"].rows) & set(halved._splits["val"].rows))
    flags = ["--data.name=digits", "--data.holdout=0.5"]
    assert main(["validate", f"--ckpt_path={checkpoint}", *flags]) == 0
    assert f"left out of val: {count} of 719 images" in capsys.readouterr().out


def test_a_switch_refuses_to_run_loaded_weights_at_no_known_epoch():
    net = tiny_model("vit_nano", Switch(epoch=1)).eval()
    net.load_state_dict(net.state_dict())
    with pytest.raises(InputError, match="after loading weights"):
        net(images())


def test_a_criterion_that_the_method_loss_would_hide_is_refused(tmp_path):
    class Smoothed(ViTClassifier):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.loss = torch.nn.CrossEntropyLoss(label_smoothing=0.2)

        def training_step(self, batch, batch_idx):
            return self.loss(self(batch[0]), batch[1])

    data = DataLoader(TensorDataset(torch.randn(8, 3, 8, 8), torch.arange(8)), batch_size=4)
    shared = {"num_classes": 10, "image_size": 8, "optimizer": partial(torch.optim.SGD, lr=0.1)}
    module = Smoothed("vit_nano", **shared, **SHAPES["vit_nano"])
    with pytest.raises(InputError, match=r"the method loss hides the module self\.loss"):
        trainer_in(tmp_path, max_epochs=1, enable_checkpointing=False).fit(module, data)
