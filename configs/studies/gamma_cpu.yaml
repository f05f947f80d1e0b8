# python train.py sweep configs/studies/gamma_cpu.yaml --out runs/gamma_cpu --jobs 2
# Width against depth in a small GPT. Gamma is width / blocks, and every shape has 0.79 to 0.80
# million parameters. 18 runs, at the rate that rules_cpu.yaml found best for both rules.
title: Width against depth on Shakespeare
summary: best
base: ../shakespeare_short.yaml
settings: {optimizer.lr: 5e-3}
grid:
  shape:
    gamma_14: {model.width: 96, model.depth: 7}
    gamma_32: {model.arch: gpt_nano}  # 128 wide and 4 deep, as in rules_cpu.yaml
    gamma_90: {model.width: 180, model.depth: 2}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1, 2]
