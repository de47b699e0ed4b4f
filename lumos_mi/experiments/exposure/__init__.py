"""How often does a corpus hold each fact?"""
