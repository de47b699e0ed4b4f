"""Fictitious diaries: recalling all of one person's entries, and what makes a model stop."""
