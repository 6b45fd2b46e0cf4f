# DETR (Carion et al., 2020), with the paper's numbers: the backbone learns at a tenth of the rate.
optimizer: adamw
lr: 1e-4
weight_decay: 1e-4
total: 300 epochs
schedule: {piecewise: {boundaries: [200 epochs], values: [1, 0.1]}}
rules:
  - {name: backbone, match: backbone, lr: 1e-5}
