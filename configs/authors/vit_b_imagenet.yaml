# After recipes/vit_imagenet.yaml. The authors' code gives ViT-B its own rate and decay.
base: vit_imagenet.yaml
model:
  arch: vit_b
optimizer:
  init_args: {lr: 1e-4, weight_decay: 1e-3}
