"""A plan resolved against parameters. Every rate is decided here."""
