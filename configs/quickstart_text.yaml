# python train.py fit --config configs/quickstart_text.yaml
# A small GPT on the bytes of Python's bundled language reference: no download, and under two minutes
# on two CPU cores.
model:
  arch: gpt_nano
  policy: Orthogonal
data:
  name: python_docs
  context: 64
  batch_size: 12
  val_tokens: 8192
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 3e-3, betas: [0.9, 0.99], weight_decay: 0.1}
groups:
  no_decay: {max_ndim: 1, weight_decay: 0.0}
schedule:
  class_path: WarmupCosine
  init_args: {warmup_steps: 50, final_lr: 3e-4}
stream:
  num_images: 12
trainer:
  max_steps: 600
  val_check_interval: 100
  gradient_clip_val: 1.0
