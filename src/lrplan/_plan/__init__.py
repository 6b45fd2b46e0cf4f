"""Plans, their rules, and their files."""
