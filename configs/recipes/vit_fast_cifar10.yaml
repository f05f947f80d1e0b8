# python train.py fit --config configs/recipes/vit_fast_cifar10.yaml
# A strong baseline for a small ViT, tuned for the shortest time to a top-1 of 62.4% on a CPU.
model:
  arch: vit_nano
  patch_size: 8
  depth: 4
  pool: mean
  policy: Linear
  label_smoothing: 0.1
  compile: auto
data:
  name: cifar10
  batch_size: 128
  num_workers: 0
  augment: {crop: none, flip: true}
# This rate is that of all but the blocks' matrices, whose rate is a multiple of it.
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 3e-3, betas: [0.9, 0.95], weight_decay: 0.0}
groups:
  hidden:
    in_blocks: true
    ndim: 2
    lr_scale: 4
    optimizer: Muon
    options: {momentum: 0.9, square_blocks: true}
schedule:
  class_path: WarmupStableDecay
  init_args: {warmup_steps: 20, decay_fraction: 0.8}
trainer:
  max_epochs: 3
  precision: auto
