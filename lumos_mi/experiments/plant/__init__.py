"""What does each presentation of a fact in training buy?"""
