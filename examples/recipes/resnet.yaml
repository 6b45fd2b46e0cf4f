# ResNet (He et al., 2015) on ImageNet at batch 256. The authors published no training code, and
# point to the one below. Their own momentum was Caffe's: `rate_in_momentum`, not `nesterov`.
# Source: github.com/facebookarchive/fb.resnet.torch, train.lua and opts.lua; and
# github.com/KaimingHe/deep-residual-networks, README.md.
optimizer: {sgd: {momentum: 0.9, nesterov: true}}
lr: 0.1
weight_decay: 1e-4
total: 90 epochs
schedule: {piecewise: {boundaries: [30 epochs, 60 epochs], values: [1, 0.1, 0.01]}}
