"""Lengths, curves and how they combine."""
