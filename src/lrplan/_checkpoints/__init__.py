"""The stored formats, and their keys."""
