"""`tune`: ratios between layers by rule, and their level by a few trials."""
