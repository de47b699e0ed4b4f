"""Which hidden states carry an answer?"""
