# python train.py fit --config configs/recipes/gpt_shakespeare_cpu.yaml
# Published loss (nanoGPT, linear rule): 1.88 on a sample of the validation text. On all of it, as
# here, nanoGPT's model gives 1.90 to 1.92. About four minutes on one CPU core.
base: base/gpt.yaml
model:
  arch: gpt_nano
data:
  name: shakespeare
  context: 64
  batch_size: 12
trainer:
  max_steps: 2000
  val_check_interval: 500
