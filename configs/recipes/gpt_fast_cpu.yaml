# python train.py fit --config configs/recipes/gpt_fast_cpu.yaml
# A strong baseline on Shakespeare, tuned for the shortest time to a loss of 1.76 on a CPU.
base: base/gpt_fast.yaml
model: {arch: gpt_nano, depth: 2, heads: 2, smear: 3}
data:
  name: shakespeare
  context: 64
  batch_size: 12
trainer:
  max_steps: 380
