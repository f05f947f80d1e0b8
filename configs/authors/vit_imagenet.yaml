# After recipes/vit_imagenet.yaml. The authors' code also crops less than the paper says.
base: vit.yaml
data:
  augment: {crop_scale: [0.8, 1.0]}
