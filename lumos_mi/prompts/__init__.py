"""How a model is asked: from a fact, a question, a text or a list of messages to a row of tokens with named spans."""
