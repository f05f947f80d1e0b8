# x + RMSNorm(f), on an embedding that is normed too (arXiv 2502.02732)
model:
  policy: PeriNorm
