"""A plan resolved against parameters: groups, history, resuming, and the table."""
