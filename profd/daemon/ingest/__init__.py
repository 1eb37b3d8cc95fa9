"""The clients, and the decoding of their events into batches.

registry.py holds the clients. There are two kinds, behind the interface in client.py: those that
write to shared memory (shared_memory/), and those that send messages on the socket (messages/).

exit_watcher    notices how a client's process ends; out_of_memory recognises the OOM killer
ancestry        finds each client's parent among the clients
program         a client as the data sources see it; program_settings holds its own settings
details         checks and encodes the args and flow keys of either kind of client
"""
