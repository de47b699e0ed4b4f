"""What can be read from each layer of an activation file?"""
