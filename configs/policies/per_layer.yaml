# Orthogonal in the first two and last two blocks, linear between
model:
  policy:
    class_path: PerLayer
    init_args: {blocks: [0, 1, -2, -1]}
