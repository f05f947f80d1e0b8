# x + alpha f_perp, from alpha = 0
model:
  policy:
    class_path: ReZero
    init_args: {inner: Orthogonal}
