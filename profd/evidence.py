"""The names under which profd records the evidence that diagnosis reads.

The integrations and the daemon's sources write these, and the summaries and diagnosis read them.
Traced programs import this module, so it imports nothing.
"""

# The categories of ranges that are a phase of their own.
COMPILE = "compile"  # also that of the marks about compilation
EVALUATION = "evaluation"
CHECKPOINT = "checkpoint"

LOADER_START = "start DataLoader"  # the name of a range, which begins an epoch
REQUEST = "request"  # the name of a server's range
STREAMED = "streamed"  # an arg of that range, if the response came in parts

# The domain of a model's call, or of a backward pass, whose layers layer_period left out.
WITHOUT_LAYERS = "without layers"

# The name and category of marks.
RECOMPILE_LIMIT = "recompile limit", COMPILE
SKIPPED_UPDATE = "skipped update", "optimizer"
THREAD_EXCEPTION = "thread exception", "exception"
INPUT_SHAPES = "input shapes", "inputs"
LOOP_STALL = "blocked loop", "event loop"
AWAITING = "awaiting", "event loop"  # where a task waits from now on
CAPTURING_KERNELS = "capturing kernels", "gpu"
KERNELS_CAPTURED = "kernels captured", "gpu"  # its args say how that went

# The args of a step that say how much work it does.
WORK_ARGS = ("samples", "tokens", "flops")

# Counters of what a model has been given so far in the open step, inferred from shapes.
INPUT_SAMPLES = "input_samples"
INPUT_TOKENS = "input_tokens"
INPUT_SIZE = "input_size"  # in elements

# Counters of a process. docs/counters.md gives their units.
CPU = "cpu"
RUN_QUEUE_DELAY = "run_queue_delay"
CPU_THROTTLED = "cpu_throttled"
CPU_LIMIT = "cpu_limit"
CPUS_ALLOWED = "cpus_allowed"
THREADS = "threads"
MAJOR_FAULTS = "major_faults"
DISK_READ = "disk_read"
DISK_WRITE = "disk_write"
RSS = "rss"
PRIVATE_MEMORY = "private_memory"
MEMORY_LIMIT = "memory_limit"
LOOP_LAG = "loop_lag_ms"

# Counters of the host.
CPU_PRESSURE = "cpu_pressure"
IO_PRESSURE = "io_pressure"
MEMORY_PRESSURE = "memory_pressure"
