"""Loading models, and running them."""
