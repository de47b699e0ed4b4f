"""For tests that write a run folder and look at none of its figures."""

from unittest import mock

# Laying the figures out takes longer than a tiny model's whole study.
without_layout = mock.patch("matplotlib.layout_engine.ConstrainedLayoutEngine.execute", lambda *_: None)
