"""How a model decides that a list is over. The diaries and `lists` share it."""
