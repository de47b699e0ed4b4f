"""Reading facts, questions and counts from the files that people have."""
