"""The daemon: clients in, trace files out."""
