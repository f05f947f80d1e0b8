# python train.py fit --config configs/novels.yaml --data.root DIR
# A small GPT on the bytes of a text that is too long to repeat. Our studies are sized for the 99
# novels of ELTeC-eng, 63.6 MB. About two minutes on one CPU core.
base: recipes/base/gpt.yaml
model: {arch: gpt_nano, width: 64, depth: 4, heads: 2}
data:
  name: text
  context: 64
  batch_size: 32
  val_tokens: 131072
optimizer:
  init_args: {lr: 5e-3}
schedule:
  init_args: {final_lr: 0.0}
stream:
  every_n_steps: 25
trainer:
  max_steps: 2000
  val_check_interval: 1000
