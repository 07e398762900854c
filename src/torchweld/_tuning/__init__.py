"""Searches that run the pipeline."""
