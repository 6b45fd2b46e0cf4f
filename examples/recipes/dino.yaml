# DINO (Caron et al., 2021): weight decay rises while the rate falls. The rate, the warmup and the
# decay are the paper's; the floor and the total are illustrative.
optimizer: adamw
lr: 2e-3 # 5e-4 for each 256 samples, at batch 1,024
weight_decay: {cosine: {start: 0.04, to: 0.4}}
total: 100 epochs
schedule:
  - linear: {length: 10 epochs, start: 0, to: 1}
  - cosine: {to: 5e-4}
rules:
  - {match: last_layer, frozen_until: 1 epoch, optional: true}
  - {kind: [bias, norm], wd_mult: 0}
