"""How often a model met each fact: counted in a corpus, asked of infini-gram, or planted."""
