"""What a program pays torchweld beside its kernels' time: for new lengths, calls, weights and writes."""
