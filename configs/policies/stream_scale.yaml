# (1 + alpha) x + f, the paper's Eq. 5
model:
  policy: StreamScale
