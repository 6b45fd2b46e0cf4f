"""Saving and loading an optimizer's state."""
