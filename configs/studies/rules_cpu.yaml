# python train.py sweep configs/studies/rules_cpu.yaml --out runs/rules_cpu --jobs 2
# Six rules in a small GPT, each at its own best learning rate. A rule with parameters of its own
# tunes their rate too. 43 tuning runs, then 30 runs.
title: Residual rules on Shakespeare
summary: best
base: ../shakespeare_short.yaml
tune: {optimizer.lr: [2.5e-3, 5e-3, 1e-2]}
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
    tune:  # its best lies at the edge of both shorter lists
      optimizer.lr: [2.5e-3, 5e-3, 1e-2, 2e-2]
      policy_lr_scale: [0.001, 0.01, 0.1, 1]
seeds: [0, 1, 2, 3, 4]
