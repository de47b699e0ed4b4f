"""The HTML page, from tidy tables."""
