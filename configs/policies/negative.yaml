# x - f
model:
  policy: Negative
