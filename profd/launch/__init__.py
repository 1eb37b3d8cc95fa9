"""What `profctl run` needs."""
