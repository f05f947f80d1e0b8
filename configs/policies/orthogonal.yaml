# x + f_perp, per token or pixel (the paper's Orthogonal-F)
model:
  policy: Orthogonal
