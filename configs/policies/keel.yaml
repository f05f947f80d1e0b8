# RMSNorm(a x + f), with a the number of sites (arXiv 2601.19895)
model:
  policy: Keel
