"""What `warpsmith profile` is made of: counters from Nsight Compute, and timelines from PyTorch."""
