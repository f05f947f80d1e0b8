# Orthogonal at a transformer's MLP sites
model:
  policy:
    class_path: PerLayer
    init_args: {kinds: [mlp]}
