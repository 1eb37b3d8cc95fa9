"""The daemon: clients' events in, trace files out.

Each part imports only those below it, and pyproject.toml holds them to that:

    main               the command line, and the process's own set-up
    service            builds the parts below, and runs them from start to finish
    settings, systemd  the settings in force; notifications and the descriptor store
    watching/          diagnoses jobs while they run, and reports the findings
    server/            the socket: connections, access, quotas, requests and status
    recording/         moves batches into files; rotation, retention, losses and captures
    observers/         follow the batches live: activity, awaits, progress, findings and metrics
    ingest/            the registry of clients, and the decoding of their events
    descriptor_store, processes, peers    small modules that all of the above share

What the daemon measures by itself is in profd.sources, and the file format is in profd.trace.

Threads and processes
---------------------

The event loop (the main thread) owns the socket, the connections, the quotas, the registry, the
settings, the watcher and the GPU monitor. It pairs the messages of clients that have no shared
memory, and answers requests. It never writes traces, so `status` works while the disk hangs.

The recorder thread owns the Recorder, the Storage, the open files and each client's read position.
It runs only when the loop calls RecorderRunner.call, one call at a time. (It is a thread from
anyio's pool, and so not always the same one.) The loop reads some of its state without a lock, so
such collections are replaced whole rather than changed, or are copied before they are read.

The disk sync thread calls fsync, and gives each finished file its name (recording/disk_sync.py).

Two threads build each finished trace's summary and hand it to the writer process, which is the only
one that loads DuckDB (recording/summarizer.py).

The sampler thread owns the sampling of programs (profd.sources.stacks), and hands its samples to
the recorder thread under a lock. Another thread measures each program's private memory
(profd.sources.process).

Worker threads make the other calls that can block: reading a client's /proc files or stacks,
reloading the settings, opening a trace and rendering metrics. One that hangs on a client's memory
is abandoned.

The poller process is the only one that loads NVML (profd.sources.gpu). The loop reads its reports
from a pipe.

The watcher starts a short-lived child process for each diagnosis, and for each run of the
`on_finding` command (watching/children.py).
"""

import os

# Without this, importing NumPy starts a thread for each core.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
