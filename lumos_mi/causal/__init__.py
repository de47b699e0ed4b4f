"""Trials of interventions: held-out subjects, random controls, the search, and steering."""
