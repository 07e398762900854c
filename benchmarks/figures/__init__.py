"""Turns the JSON files in benchmarks/results into the tables of the docs."""
