# python train.py fit --config configs/shakespeare_short.yaml
# nanoGPT's CPU recipe at half its length, so that a tuned study of it fits an afternoon.
base: recipes/gpt_shakespeare_cpu.yaml
stream:
  every_n_steps: 25
trainer:
  max_steps: 1000
