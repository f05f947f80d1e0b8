# The learned (rho, theta) family, starting as the orthogonal rule
model:
  policy:
    class_path: Unified
    init_args: {start: orthogonal}
