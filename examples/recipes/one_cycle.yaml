# Smith's one-cycle policy: momentum falls while the rate rises, and then both turn back.
# The shape has torch's OneCycleLR defaults. The peak is illustrative: find yours with a range test.
optimizer:
  sgd:
    momentum:
      - cosine: {length: 30%, start: 0.95, to: 0.85}
      - cosine: {to: 0.95}
lr: 0.1
schedule:
  - cosine: {length: 30%, start: 0.04, to: 1}
  - cosine: {to: 4e-6}
