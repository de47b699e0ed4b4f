"""One folder for each experiment. Read its settings.py, then steps.py, then report.py."""
