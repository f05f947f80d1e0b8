# python train.py sweep configs/studies/rules.yaml --out runs/rules --data.root DIR
# Six rules in GPT-2 124M on 10B tokens, for as long as llm.c trains it. DIR holds
# GPT-2's tokens. It is meant for a cluster. 48 tuning runs, then 18 runs.
title: Residual rules in GPT-2 124M
base: ../recipes/gpt2_124m.yaml
settings:
  data.batch_size: 512
  data.max_device_batch: 8
  schedule.warmup_steps: 700
  schedule.final_lr: 0.0
  trainer.max_steps: 18865
tune: {optimizer.lr: [6e-4, 1.2e-3, 2.4e-3, 4.8e-3]}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
  gram_schmidt: {model.policy: GramSchmidt}
  mhc:
    base: ../policies/mhc.yaml
    tune: {policy_lr_scale: [0.01, 0.1, 1]}
  mhc_orthogonal:
    base: ../policies/mhc.yaml
    model.policy.inner: Orthogonal
    tune: {policy_lr_scale: [0.01, 0.1, 1]}
  attention_residuals:
    model.policy: AttentionResiduals
    tune: {policy_lr_scale: [0.01, 0.1, 1]}
seeds: [0, 1, 2]
