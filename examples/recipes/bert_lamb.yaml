# BERT with LAMB (You et al., 2019). The shape is the paper's; the peak and the share of the warmup
# depend on the batch size, and are illustrative.
optimizer: lamb
lr: 5e-3
weight_decay: 0.01
schedule: [{warmup: 20%}, linear]
rules:
  - {kind: [bias, norm], wd_mult: 0, trust: false}
