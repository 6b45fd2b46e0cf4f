"""Parameters: their names, patterns, kinds and depth."""
