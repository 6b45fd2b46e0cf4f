"""How a run changes over time."""
