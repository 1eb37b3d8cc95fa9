"""The file format: writing, repair, retention, and the one reader."""
