# ResNet on ImageNet at batch 256. Rate, momentum and decay are those of He et al. (2015). The paper
# divides by 10 when the error stalls; doing so every 30 of 90 epochs is the usual stand-in.
optimizer: {sgd: {momentum: 0.9}}
lr: 0.1
weight_decay: 1e-4
total: 90 epochs
schedule: {piecewise: {boundaries: [30 epochs, 60 epochs], values: [1, 0.1, 0.01]}}
