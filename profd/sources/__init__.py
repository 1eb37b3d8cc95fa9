"""What the daemon measures by itself: the host and its GPUs."""
