"""Errors, statistics, files and names that every other folder uses."""
