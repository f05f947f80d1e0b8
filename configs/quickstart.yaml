# python train.py fit --config configs/quickstart.yaml
# A small ViT on scikit-learn's bundled digits: no download, and under a minute on two CPU cores.
model:
  arch: vit_nano
  policy: Orthogonal
  label_smoothing: 0.1
data:
  name: digits
  batch_size: 32
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 1e-3, weight_decay: 1e-4}
schedule:
  class_path: WarmupCosine
  init_args: {warmup_epochs: 1}
stream:
  num_images: 64
trainer:
  max_epochs: 15
