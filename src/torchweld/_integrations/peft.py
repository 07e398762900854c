"""What torchweld knows about PEFT's layers."""

# These lists say what was added into the weights. So two modules on the same weights must have the same list.
RECORDS_OF_WEIGHTS = frozenset({"merged_adapters"})
