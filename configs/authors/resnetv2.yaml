# After recipes/resnetv2_tiny_imagenet.yaml. The authors' code crops less than the paper says.
data:
  augment: {crop_scale: [0.7, 1.0]}
