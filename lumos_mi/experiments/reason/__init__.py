"""Arithmetic word problems: sampled solutions, pass@k, consistency and self-verification."""
