"""What every experiment shares: its run folder, its result and its HTML page."""
