# python train.py sweep configs/studies/ladder.yaml --out runs/ladder --data.root DIR
# ladder_cpu.yaml at full size, for a cluster. DIR holds 10B of GPT-2's tokens, so none repeats.
# The top rung tries fewer rates; move them if the lower rungs' best lie elsewhere.
# 75 tuning runs, then 36 runs.
title: A ladder from 30M to 459M parameters
base: ../recipes/gpt2_124m.yaml
settings:
  budget.tokens_per_parameter: 20
  data.batch_size: 256
  data.max_device_batch: 8
  schedule.final_lr: 0.0
ladder:  # a fifth of each run is warm-up
  30M: {model.width: 384, model.depth: 6, model.heads: 6, schedule.warmup_steps: 460}
  82M: {model.width: 640, model.depth: 10, model.heads: 10, schedule.warmup_steps: 1250}
  181M: {model.width: 896, model.depth: 14, model.heads: 14, schedule.warmup_steps: 2760}
  459M:
    model.width: 1280
    model.depth: 20
    model.heads: 20
    schedule.warmup_steps: 7000
    tune: {optimizer.lr: [6e-4, 1.2e-3, 2.4e-3]}
tune: {optimizer.lr: [6e-4, 1.2e-3, 2.4e-3, 4.8e-3]}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
  mhc:
    base: ../policies/mhc.yaml
    tune: {policy_lr_scale: [0.01, 0.1, 1]}
seeds: [0, 1, 2]
