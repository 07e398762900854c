"""MaxUnpool in which the last of repeated indices wins."""
