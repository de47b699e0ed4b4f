"""A fact's route from its subject to the answer: which heads carry it, where it fails, and what erasing it does."""
