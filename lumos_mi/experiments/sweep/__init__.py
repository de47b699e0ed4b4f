"""One experiment, run over many models, revisions and seeds."""
