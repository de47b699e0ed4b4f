"""A user's own experiment, as a run folder with a report."""
