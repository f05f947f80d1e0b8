# python train.py fit --config configs/cifar10_cpu.yaml
# A small ViT on all of CIFAR-10: 3,120 steps, enough to show the transition point on a CPU.
model:
  arch: vit_nano
  patch_size: 8
  policy: Orthogonal
  label_smoothing: 0.1
  compile: auto
data:
  name: cifar10
  batch_size: 128
  num_workers: 0
  augment: {crop: pad, flip: true}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 1e-3, weight_decay: 1e-4}
schedule:
  class_path: WarmupCosine
  init_args: {warmup_epochs: 0.5}
stream:
  every_n_steps: 25
trainer:
  max_epochs: 8
  precision: auto
