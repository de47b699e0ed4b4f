"""Interactive views: the data of each kind, and the one script that shows them in notebooks and in saved pages."""
