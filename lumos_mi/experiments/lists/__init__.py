"""Ask a model for every member of a real set, and find out why its list ends where it does."""
