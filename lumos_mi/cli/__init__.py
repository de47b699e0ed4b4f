"""The lumos-mi command: arguments in, one library call, result out."""
