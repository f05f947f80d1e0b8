# x + alpha f, from alpha = 0
model:
  policy: ReZero
