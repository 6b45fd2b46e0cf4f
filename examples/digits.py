"""scikit-learn's handwritten digits, as the short examples use them."""

import numpy as np
from sklearn.datasets import load_digits

_data = load_digits()
_order = np.random.default_rng(0).permutation(len(_data.target))
_images, _labels = (_data.data[_order] / 16).astype("float32"), _data.target[_order]
IMAGES, LABELS = _images[:1280], _labels[:1280]
TEST_IMAGES, TEST_LABELS = _images[1280:], _labels[1280:]


def batch(step, size=64):
    chosen = np.arange(step * size, (step + 1) * size) % len(LABELS)
    return IMAGES[chosen], LABELS[chosen]


def report(logits):
    print(f"Held-out accuracy: {(np.asarray(logits).argmax(1) == TEST_LABELS).mean():.1%}")
