"""Capture, and the HDF5 format."""
