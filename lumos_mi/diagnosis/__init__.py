"""Why a fact is not said, and which answers are wrong. Both draw on probes and on behaviour."""
