# python train.py sweep configs/studies/rules_cpu.yaml --out runs/rules_cpu --jobs 2
# Six rules in a small GPT, each at its own best learning rate. 24 tuning runs, then 30 runs.
title: Residual rules on Shakespeare
base: ../shakespeare_short.yaml
tune: {optimizer.lr: [1.25e-3, 2.5e-3, 5e-3, 1e-2]}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
  gram_schmidt: {model.policy: GramSchmidt}
  mhc: {model.policy: HyperConnections, model.policy.mixing: sinkhorn}
  mhc_orthogonal:
    {model.policy: HyperConnections, model.policy.mixing: sinkhorn, model.policy.inner: Orthogonal}
  attention_residuals: {model.policy: AttentionResiduals}
seeds: [0, 1, 2, 3, 4]
