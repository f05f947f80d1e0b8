# After a ViT recipe. The paper names AdamW; the authors' code uses Adam with coupled L2.
optimizer:
  class_path: torch.optim.Adam
