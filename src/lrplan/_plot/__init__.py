"""Pictures of runs. Only this package uses matplotlib."""
