# ULMFiT's classifier (Howard and Ruder, 2018): each layer at 1/2.6 of the one above. The head trains
# for an epoch, then with the last layer for another, then with all, each time under a slanted
# triangle. The total is illustrative. The authors also begin each stage with fresh moments, and
# clip the gradient's norm at 25, which is left to your loop.
# Source: github.com/fastai/fastai, courses/dl2/imdb_scripts/train_clas.py and old/fastai/sgdr.py.
optimizer: {adam: {beta1: 0.8, beta2: 0.99}}
lr: 0.01
weight_decay: 1e-6
total: 10 epochs
schedule:
  - repeat:
      times: 2
      phases:
        - linear: {length: 0.333333333 epochs, start: 0.125, to: 1}
        - linear: {length: 0.666666667 epochs, to: 0.125}
  - linear: {length: 1 epoch, start: 0.125, to: 1} # an eighth of what is left
  - linear: {to: 0.125}
layer_decay: 0.3846153846
rules:
  - {depth: 1, frozen_until: 1 epoch}
  - {depth: "2..", frozen_until: 2 epochs}
