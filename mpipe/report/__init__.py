"""Shows and logs a run's progress."""
