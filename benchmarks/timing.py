"""Timing contenders in turns in one process, so that a busy machine slows all alike."""

import statistics
import time


def in_turns(contenders, rounds, calls=1, between=()):
    """Each contender's median seconds per call. A contender must wait for its own result."""
    seconds = {name: [] for name in contenders}
    for round_ in range(-2, rounds):  # two rounds to warm up
        for reset in between:
            reset()
        names = list(contenders)
        for name in names[round_ % len(names) :] + names[: round_ % len(names)]:
            start = time.perf_counter()
            for _ in range(calls):
                contenders[name]()
            if round_ >= 0:
                seconds[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times) for name, times in seconds.items()}


def report(title, seconds, notes=None):
    """Print each time, and its ratio to lrplan's."""
    print(f"\n{title}")
    for name, taken in seconds.items():
        shown = f"{taken * 1e3:9.1f} ms" if taken > 1e-3 else f"{taken * 1e6:9.1f} us"
        note = (notes or {}).get(name, "")
        print(
            f"  {name:<34}{shown}  lrplan takes {seconds['lrplan'] / taken:5.2f}x  {note}".rstrip()
        )
