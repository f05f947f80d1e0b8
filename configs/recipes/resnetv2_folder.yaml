# python train.py fit --config configs/recipes/resnetv2_folder.yaml --data.root DIR
# Your own class folders, under the TinyImageNet recipe. No published score.
base: base/resnetv2.yaml
data:
  name: folder
  image_size: 64
  augment: {crop: resized}
