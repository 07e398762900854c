"""Scripted and traced modules, on the common pipeline."""
