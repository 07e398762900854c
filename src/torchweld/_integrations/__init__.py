"""What torchweld knows about particular libraries."""
