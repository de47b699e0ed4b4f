"""Does the model know when its answer is wrong?"""
