# Orthogonal at a transformer's attention sites
model:
  policy:
    class_path: PerLayer
    init_args: {kinds: [attn]}
