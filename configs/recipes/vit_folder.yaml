# python train.py fit --config configs/recipes/vit_folder.yaml --data.root DIR
# Your own class folders, under the TinyImageNet recipe with a smaller batch. No published score.
base: vit_tiny_imagenet.yaml
data:
  name: folder
  image_size: 64
  batch_size: 128
