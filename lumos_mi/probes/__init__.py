"""Per-layer read-outs, their controls and the onset layer."""
