# What the paper's ViT recipes share. Run one of the files in the folder above.
model:
  arch: vit_s
  policy: Orthogonal
  label_smoothing: 0.1
  compile: auto
data:
  batch_size: 1024
  max_device_batch: 256
  augment:
    crop: pad
    flip: true
    randaugment_ops: 9
    randaugment_magnitude: 5
    color_jitter: [0.4, 0.4, 0.4, 0.1]
    erase_probability: 0.25
    mixup: 0.8
    cutmix: 1.0
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 1e-3, weight_decay: 1e-4}
schedule:
  class_path: WarmupCosine
  init_args: {warmup_epochs: 10}
trainer:
  max_epochs: 300
  precision: auto
