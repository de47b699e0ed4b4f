"""What happens inside the model on one prompt?"""
