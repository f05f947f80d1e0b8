# python train.py sweep configs/studies/main.yaml --out runs/main
# The paper's Table 2: every model, data set and rule. 260 runs; choose among them with --only.
title: Top-1 accuracy by model, data set and rule
summary: best5  # the paper's score
grid:
  setting:
    vit_s-cifar10: {base: ../recipes/vit_cifar10.yaml, model.arch: vit_s}
    vit_s-cifar100: {base: ../recipes/vit_cifar100.yaml, model.arch: vit_s}
    vit_s-tiny_imagenet: {base: ../recipes/vit_tiny_imagenet.yaml, model.arch: vit_s}
    vit_s-imagenet: {base: ../recipes/vit_imagenet.yaml, model.arch: vit_s}
    vit_b-cifar10: {base: ../recipes/vit_cifar10.yaml, model.arch: vit_b}
    vit_b-cifar100: {base: ../recipes/vit_cifar100.yaml, model.arch: vit_b}
    vit_b-tiny_imagenet: {base: ../recipes/vit_tiny_imagenet.yaml, model.arch: vit_b}
    vit_b-imagenet: {base: ../recipes/vit_imagenet.yaml, model.arch: vit_b}
    resnetv2_18-cifar10: {base: ../recipes/resnetv2_cifar10.yaml, model.arch: resnetv2_18}
    resnetv2_18-cifar100: {base: ../recipes/resnetv2_cifar100.yaml, model.arch: resnetv2_18}
    resnetv2_18-tiny_imagenet: {base: ../recipes/resnetv2_tiny_imagenet.yaml, model.arch: resnetv2_18}
    resnetv2_34-cifar10: {base: ../recipes/resnetv2_cifar10.yaml, model.arch: resnetv2_34}
    resnetv2_34-cifar100: {base: ../recipes/resnetv2_cifar100.yaml, model.arch: resnetv2_34}
    resnetv2_34-tiny_imagenet: {base: ../recipes/resnetv2_tiny_imagenet.yaml, model.arch: resnetv2_34}
    resnetv2_50-cifar10: {base: ../recipes/resnetv2_cifar10.yaml, model.arch: resnetv2_50}
    resnetv2_50-cifar100: {base: ../recipes/resnetv2_cifar100.yaml, model.arch: resnetv2_50}
    resnetv2_50-tiny_imagenet: {base: ../recipes/resnetv2_tiny_imagenet.yaml, model.arch: resnetv2_50}
    resnetv2_101-cifar10: {base: ../recipes/resnetv2_cifar10.yaml, model.arch: resnetv2_101}
    resnetv2_101-cifar100: {base: ../recipes/resnetv2_cifar100.yaml, model.arch: resnetv2_101}
    resnetv2_101-tiny_imagenet: {base: ../recipes/resnetv2_tiny_imagenet.yaml, model.arch: resnetv2_101}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
  global: {model.policy: Orthogonal, model.policy.scope: global}
exclude: ["vit_*/global"]
seeds: [0, 1, 2, 3, 4]
