"""Automatic mixed precision: the mode in force, and the int8 calibration file."""
