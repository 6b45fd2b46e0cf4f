# The one-cycle policy (Smith, 2018) in the form that torch gives it: momentum falls while the rate
# rises, and then both turn back. Torch turns, and ends, one update sooner. Smith's own runs rise
# and fall in straight lines. The peak is illustrative: find yours with a range test.
# Source: torch.optim.lr_scheduler.OneCycleLR, with its defaults. Smith's runs are logged in
# github.com/lnsmith54/hyperParam1, Cifar/results.
optimizer:
  sgd:
    momentum:
      - cosine: {length: 30%, start: 0.95, to: 0.85}
      - cosine: {to: 0.95}
lr: 0.1
schedule:
  - cosine: {length: 30%, start: 0.04, to: 1}
  - cosine: {to: 4e-6}
