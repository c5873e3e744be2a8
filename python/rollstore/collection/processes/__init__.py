"""Local worker processes: starting them, talking to them, and noticing when they fail."""
