# The pretrained backbone learns slowly, and the new head fast.
optimizer: adamw
lr: 3e-3
weight_decay: 0.05
schedule:
  - warmup: 10%
  - cosine: {to: 0.01}
layer_decay: 0.9
rules:
  - {name: head, match: classifier, lr_mult: 1, optional: true} # the bare backbone has none
  - {match: embeddings, exclude: patch_embeddings, frozen_until: 10%}
  - {name: backbone, lr_mult: 0.02}
  - {kind: [bias, norm], wd_mult: 0}
