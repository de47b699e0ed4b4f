"""General figures, from tables and arrays."""
