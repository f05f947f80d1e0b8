# python train.py sweep configs/studies/learned.yaml --out runs/learned
# The paper's Figures 4 and 12: where rules with learned parameters go. 15 runs.
# The model and data set are our choice.
title: Learned residual rules
base: ../recipes/vit_tiny_imagenet.yaml
arms:
  linear: {model.policy: Linear}
  stream_scale: {model.policy: StreamScale}
  stream_scale_orthogonal: {model.policy: StreamScale, model.policy.inner: Orthogonal}
  unified_linear: {model.policy: Unified, model.policy.start: linear}
  unified_orthogonal: {model.policy: Unified, model.policy.start: orthogonal}
seeds: [0, 1, 2]
