"""Where do facts become separable, and how much of them does the model say?"""
