"""Clients that write their events to shared memory, which docs/shared-memory.md describes.

ring.py copies records out of the memory, records.py decodes them into batches, and ring_client.py
keeps the read position.
"""

from profd import client

__path__ += client.built_folders(__name__)
