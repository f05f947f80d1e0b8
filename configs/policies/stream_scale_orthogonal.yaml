# (1 + alpha) x + f_perp, as in the authors' code
model:
  policy:
    class_path: StreamScale
    init_args: {inner: Orthogonal}
