"""Four-option questions, written by a model from passages of a corpus."""
