# DINO (Caron et al., 2021): weight decay rises while the rate falls. The authors' warmup reaches
# its peak one update sooner. They also clip each tensor's gradient at 3, which is left to your loop.
# Source: github.com/facebookresearch/dino, main_dino.py and utils.py.
optimizer: adamw
lr: 2e-3 # 5e-4 for each 256 samples, at batch 1,024
weight_decay: {cosine: {start: 0.04, to: 0.4}}
total: 100 epochs
schedule:
  - linear: {length: 10 epochs, start: 0, to: 1}
  - cosine: {to: 5e-4} # a rate of 1e-6
rules:
  - {match: last_layer, frozen_until: 1 epoch, optional: true}
  - {kind: [bias, norm, vector], wd_mult: 0}
