"""The update formulas that bindings share."""
