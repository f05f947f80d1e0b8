# python train.py sweep configs/studies/ladder_cpu.yaml --out runs/ladder_cpu --jobs 2 --data.root DIR
# Four sizes over a hundredfold range of compute, on text that never repeats.
# The recipe is nanoGPT's. 66 tuning runs, then 36 runs.
title: A ladder on the novels
summary: best
base: ../novels.yaml
settings:
  budget.tokens_per_parameter: 20
  data.batch_size: 16
  trainer.val_check_interval: 1.0
  stream.every_n_steps: 100
ladder:  # a fifth of each run is warm-up, because a short one makes the seeds scatter
  22k: {model.width: 24, model.depth: 2, schedule.warmup_steps: 85}
  47k: {model.width: 32, model.depth: 3, schedule.warmup_steps: 185}
  127k: {model.width: 48, model.depth: 4, schedule.warmup_steps: 500}
  267k:
    model.width: 64
    model.depth: 5
    schedule.warmup_steps: 1040
    tune: {optimizer.lr: [2.5e-3, 5e-3, 1e-2, 2e-2]}
tune: {optimizer.lr: [2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2, 8e-2]}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
  mhc: {base: ../policies/mhc.yaml, policy_lr_scale: 0.1}
seeds: [0, 1, 2]
