# python train.py sweep configs/studies/representation.yaml --out runs/representation
# The paper's Table 4: rank, entropy, spread and similarity of the final features. 6 runs.
# The model and data set are our choice. Every study's report has this table.
title: Final features of ViT-S on TinyImageNet
summary: best5  # the paper's score
base: ../recipes/vit_tiny_imagenet.yaml
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1, 2]
