# x + f
model:
  policy: Linear
