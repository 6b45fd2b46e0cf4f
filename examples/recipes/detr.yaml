# DETR (Carion et al., 2020) on a ResNet. The backbone learns at a tenth of the rate, but for its
# stem, its first stage and its batch norms, which are frozen. The names are torchvision's.
# DETR also clips the gradient's norm at 0.1, which is left to your loop.
# Source: github.com/facebookresearch/detr, main.py and models/backbone.py.
optimizer: adamw
lr: 1e-4
weight_decay: 1e-4
total: 300 epochs
schedule: {piecewise: {boundaries: [200 epochs], values: [1, 0.1]}}
freeze_stats: true
rules:
  - {match: "backbone.**.{conv1,layer1}", exclude: "layer{2,3,4}", frozen: true, optional: true}
  - {match: backbone, kind: norm, frozen: true, optional: true}
  - {name: backbone, match: backbone, lr: 1e-5}
