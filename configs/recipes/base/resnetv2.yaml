# What the paper's ResNetV2 recipes share. Run one of the files in the folder above.
model:
  arch: resnetv2_18
  policy: Orthogonal
  compile: auto
data:
  batch_size: 128
  augment: {crop: pad, flip: true}
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.1, momentum: 0.9, weight_decay: 5e-4}
schedule:
  class_path: MultiStep
  init_args: {milestones: [80, 120], decay: 0.2}
trainer:
  max_epochs: 200
  gradient_clip_val: 1.0
  precision: auto
