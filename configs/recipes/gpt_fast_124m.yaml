# python train.py fit --config configs/recipes/gpt_fast_124m.yaml --data.root DIR
# The strong recipe at GPT-2's size, for GPUs. DIR holds GPT-2's tokens of FineWeb. The length and
# the rates are those with which modded-nanogpt's track for optimizers reaches a loss of 3.28.
base: base/gpt_fast.yaml
model: {arch: gpt_124m, heads: 6, norm: rms, qk_norm: true, logit_cap: 15}
data:
  name: tokens
  vocab_size: 50304
  context: 1024
  batch_size: 512
  max_device_batch: 16
  val_tokens: 10485760
optimizer:
  init_args: {lr: 0.015}
groups:
  hidden: {lr_scale: 1.67, weight_decay: 0.05, options: {momentum: 0.95}}
  embedding: {lr_scale: 47}
  head: {lr_scale: 0.27}
trainer:
  max_steps: 3250
  val_check_interval: 250
