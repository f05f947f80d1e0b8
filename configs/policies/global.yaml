# x + f_perp, per sample (the paper's Orthogonal-G)
model:
  policy:
    class_path: Orthogonal
    init_args: {scope: global}
