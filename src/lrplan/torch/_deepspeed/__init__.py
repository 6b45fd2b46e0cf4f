"""Training under a DeepSpeed engine."""
