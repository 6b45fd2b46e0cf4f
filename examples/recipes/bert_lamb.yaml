# BERT with LAMB (You et al., 2019). The peak and the share of the warmup depend on the batch size,
# and are illustrative. BERT also clips the gradient's norm at 1, which is left to your loop.
# Source: github.com/google-research/bert, optimization.py; for LAMB, github.com/tensorflow/models,
# official/nlp/optimization.py, and github.com/tensorflow/addons, optimizers/lamb.py.
optimizer: lamb
lr: 5e-3
weight_decay: 0.01
schedule:
  - linear: {length: 20%, start: 0, to: 1}
  - linear: {start: 0.8} # the decay counts from update 0, so this is 1 less the warmup's share
rules:
  - {kind: [bias, norm], wd_mult: 0, trust: false}
