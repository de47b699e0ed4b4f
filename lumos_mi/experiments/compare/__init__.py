"""How do results change with a model's size or its training?"""
