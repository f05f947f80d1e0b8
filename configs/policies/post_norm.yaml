# N(x + F(x)), as in the original Transformer
model:
  policy: PostNorm
