"""From a name, a folder or another library's object to a checked model."""
