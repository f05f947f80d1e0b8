# python train.py sweep configs/studies/depth_rate_cpu.yaml --out runs/depth_rate_cpu --jobs 2 --data.root DIR
# The 12 blocks of depth_cpu.yaml, at a rate between the two that nearly tied in its tuning.
title: Twelve blocks at a rate between 0.01 and 0.02
base: ../compare.yaml
settings:
  model: {depth: 12, width: 36, mlp_width: 155, heads: 1, compile: true}
  data.name: text
  optimizer.lr: 0.014
  trainer.max_steps: 600
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
