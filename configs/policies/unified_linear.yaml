# The learned (rho, theta) family, starting as the linear rule
model:
  policy:
    class_path: Unified
    init_args: {start: linear}
