"""Real data for the tuning benchmark, all of which ships with Python or scikit-learn.

Each function gives three splits, of (inputs, targets): to train on, to validate on, and to test on.
"""

import functools
import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits, load_sample_images

LIBRARY = Path(sysconfig.get_path("stdlib"))
PACKAGES = ("asyncio", "email", "http", "logging", "multiprocessing", "unittest", "urllib", "xml")
LETTERS = 96  # ASCII's printable characters


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def split(inputs, targets, held_out):
    order = torch.randperm(len(inputs), generator=seeded(0))
    parts = order[2 * held_out :], order[:held_out], order[held_out : 2 * held_out]
    return [(inputs[part], targets[part]) for part in parts]


def source_of(package):
    files = sorted((LIBRARY / package).glob("*.py")) + sorted((LIBRARY / package).glob("*/*.py"))
    return " ".join(file.read_text("utf-8") for file in files if "test" not in file.parts[-2:])


@functools.cache
def letters(kind, length=32):
    """Stretches of Python's `manual` or of its library's `source`, and each next character."""
    text = " ".join(topics.values()) if kind == "manual" else " ".join(map(source_of, PACKAGES))
    codes = torch.tensor(list(re.sub(r"\s+", " ", text).encode("ascii", "ignore"))) - 32
    rows = codes.clamp(min=0).unfold(0, length + 1, length + 1)
    return split(rows[:, :-1], rows[:, 1:], 256)


@functools.cache
def masked_letters():
    """Stretches of the manual with a fifth of their letters hidden, and those letters."""
    random, splits = seeded(2), []
    for rows, _ in letters("manual"):
        rows = rows.reshape(-1, 16)
        hidden = torch.rand(rows.shape, generator=random) < 0.2
        splits.append((rows.masked_fill(hidden, LETTERS), rows.masked_fill(~hidden, -100)))
    return splits


@functools.cache
def digits(size, channels=1, noise=0.0, held_out=2):
    """Handwritten digits, each several times over: turned, shifted, scaled and with noise."""
    data, random = load_digits(), seeded(1)
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    splits = split(images, torch.tensor(data.target), 400)
    for index, copies in enumerate((8, held_out, held_out)):
        images, labels = (torch.cat([each] * copies) for each in splits[index])
        warps = torch.eye(2, 3) * 1.15 + 0.13 * torch.randn(len(images), 2, 3, generator=random)
        grid = F.affine_grid(warps, (len(images), 1, size, size), align_corners=False)
        images = F.grid_sample(images, grid, align_corners=False)
        images += noise * torch.randn(images.shape, generator=random)
        splits[index] = (3 * images - 0.7).expand(-1, channels, -1, -1), labels
    return splits


@functools.cache
def snippets(model, length=10):
    """A few words of the library's source, and their package. Also the tokens that occur."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(model), []
    for package in PACKAGES:
        words = re.findall(r"[A-Za-z][a-z]{2,}", source_of(package))
        ids = tokenizer(" ".join(words[:16000]), add_special_tokens=False, verbose=False).input_ids
        found = torch.tensor(ids).unfold(0, length, length)
        rows.append(found[torch.randperm(len(found), generator=seeded(0))[:250]])
    tokens, inputs = torch.cat(rows).unique(return_inverse=True)
    return split(inputs, torch.arange(len(PACKAGES)).repeat_interleave(250), 400), tokens


@functools.cache
def patches(size=8):
    """Squares of two photographs, with noise and without."""
    photos = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    photos = F.avg_pool2d(photos.permute(0, 3, 1, 2) / 128 - 1, 2)
    clean = F.unfold(photos, size, stride=size).transpose(1, 2).reshape(-1, 3, size, size)
    return split(clean + 0.3 * torch.randn(clean.shape, generator=seeded(1)), clean, 500)


@functools.cache
def colours():
    """Those squares with noise, and the true colour of a pixel in their middle, from 0 to 255."""
    return [(noisy, 128 * (clean[..., 4, 4] + 1)) for noisy, clean in patches()]
