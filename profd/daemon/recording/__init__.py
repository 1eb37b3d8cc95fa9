"""Moves batches from clients and sources into trace files.

runner          runs the recorder on its thread, and is the event loop's only way to it
recorder        one round of reading and writing; start, stop and dump; when files rotate
pipeline        one owner's clients, and the rotation of that owner's file
output          the file that is being written, or the buffer that stands in for it
storage         the folder: repair after a crash, and retention
disk_sync       the thread that calls fsync, and gives finished files their names
interruption    marks a file that a killed daemon left as interrupted
summarizer      builds each file's summary; summary_writer runs the process that stores it
losses          counts what was lost
timed_captures  tracks the running captures, so that they can be ended early
step_capture    `profctl start --steps`; kernel_capture adds `--kernels`
heap            tunes malloc for the recorder's large buffers
"""
