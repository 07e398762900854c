"""Observers, the recipe that they give, and the arithmetic of scales."""
