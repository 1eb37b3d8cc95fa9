"""Every job with its right answer. The faults are planted, and the answers are model-labelled.

An answer follows from what the job's docstring says is planted, never from what `advise` says.
"""

import signal

from tests.scorecard.answer import Answer, Between, Measured, near
from tests.scorecard.job import ALONE, ASLEEP, Job

MB = 10**6
STOPPED = 128 + signal.SIGTERM
SAVING_TIME = Measured("saving_s", relative_margin=0.25)

SLOWDOWNS = [
    Job(
        "slower_from_halfway",
        Answer(
            "slowdown",
            where="log_metrics",
            evidence={"step": near(150, 5), "change_percent": Between(25, 55)},
        ),
    ),
    Job(
        "growing_history",  # a gradual change is seen only some time after it begins
        Answer(
            "slowdown",
            where="count_duplicates|in seen",
            evidence={"step": Between(1400, 2000), "change_percent": Between(30, 700)},
        ),
    ),
    Job(
        "longer_sequences",
        Answer(
            "slowdown",
            message=("input",),
            evidence={"step": near(400, 5), "change_percent": Between(80, 600)},
        ),
    ),
    Job(
        "trainer_slow_callback",
        Answer(
            "slowdown",
            where="weight_quantiles",
            evidence={"step": near(300, 5), "change_percent": Between(40, 400)},
        ),
    ),
    Job(
        "jax_metrics_server_down",
        Answer(
            "slowdown",
            where="report_with_retries",
            evidence={"step": near(260, 3), "change_percent": Between(750, 1050)},
        ),
        torch=False,
        cores=ASLEEP,
        startup_s=3,
    ),
    Job(
        "gpu_slows_down",
        [
            Answer("throttling"),
            Answer(
                "slowdown",
                message=("clock",),
                evidence={"step": near(150, 5), "change_percent": near(65, 10)},
            ),
        ],
        torch=False,
        gpu="standin",
        cores=ASLEEP,
        startup_s=2,
    ),
]

RECOMPILATIONS = [
    Job(
        "recompiles",  # PyTorch calls a compiled nn.Sequential by any of these names
        Answer(
            "recompilation",
            says=("size|shape|dimension",),
            evidence={"function": "Sequential|forward", "count": Between(29, 30)},
        ),
    ),
    Job(
        "recompile_limit",
        Answer(
            "recompilation",
            says=("annealed_loss", "limit"),
            evidence={"function": "annealed_loss", "count": Between(7, 9)},
        ),
    ),
    Job(
        "jax_recompiles",
        Answer(
            "recompilation",
            says=("train_step",),
            evidence={"function": "train_step", "count": Between(59, 60)},
        ),
    ),
]

CONTENTION = [
    Job(
        "half_a_core",
        Answer("cpu_starved", says=("quota",), evidence={"cause": "quota"}),
        cpu_quota=0.5,
        cores=ALONE,
    ),
    Job("noisy_neighbour", Answer("cpu_starved", evidence={"cause": "neighbour"}), cores=ALONE),
    Job(
        "oversubscribed",
        Answer("cpu_starved", says=("threads",), evidence={"cause": "threads"}),
        cores=ALONE,
    ),
]

WASTED_TIME = [
    Job("slow_start", Answer("slow_start", where="load_weights"), cores=ASLEEP),
    Job(
        "lightning_slow_setup", Answer("slow_start", where="list_bucket"), cores=ASLEEP, startup_s=9
    ),
    Job(
        "skipped_updates",
        Answer("skipped_updates", evidence={"skipped": near(300, 2), "step": near(100, 2)}),
    ),
    Job(
        "saves_to_slow_storage",
        Answer("slow_step", message=("checkpoint",), seconds=SAVING_TIME),
    ),
    Job(
        "trainer_saves_too_often", Answer("slow_step", message=("checkpoint",), seconds=SAVING_TIME)
    ),
    Job("lightning_validates_too_often", Answer("slow_step", message=("evaluat|validat",))),
    Job("large_heap", Answer("slow_step", message=("garbage",), suggestion=r"gc\.freeze")),
    Job(
        "one_long_step",
        Answer("slow_step", where="renew_lease", evidence={"step": near(140, 1)}),
        torch=False,
        cores=ASLEEP,
        startup_s=2,
    ),
    Job(
        "fsdp_late_rank",
        Answer("straggler", where="write_debug_dump", rank=1),
        ranks=2,
        cores=ALONE,
        startup_s=10,
    ),
]

LOADERS = [
    Job("slow_tokenizer", Answer("input_bound", where=r"\btokenize\b")),
    Job(
        "lightning_remote_reads",
        Answer("input_bound", where="fetch_object"),
        startup_s=9,
    ),
    Job(
        "stuck_loader",
        Answer("hang", where="read_record"),
        stop_after=("opening a record", 15),
        exit_code=STOPPED,
        cores=ASLEEP,
        startup_s=7,
    ),
]

MEMORY = [
    Job(
        "leak",
        Answer("memory_growth", evidence={"bytes_per_step": near(MB, MB / 4), "phase": "training"}),
    ),
    Job(
        "keeps_predictions",
        Answer(
            "memory_growth", evidence={"bytes_per_step": near(MB, MB / 3), "phase": "evaluation"}
        ),
    ),
    Job(
        "workers_copy_the_dataset",  # 1 MB a step for one worker, and 2 MB for both
        Answer(
            "memory_growth",
            evidence={"counter": "private_memory", "bytes_per_step": Between(0.7 * MB, 2.5 * MB)},
        ),
    ),
    Job(
        "leak_to_the_limit",
        Answer("crash|memory_growth", says=("out-of-memory",)),
        memory_limit=900 * MB,
        exit_code=128 + signal.SIGKILL,
    ),
]

HANGS = [
    Job(
        "stale_lock",
        Answer("hang", where=r"FileBaton|file_baton\.py"),
        stop_after=("building the extension", 70),
        exit_code=STOPPED,
        cores=ASLEEP,
    ),
    Job(
        "pool_worker_killed",
        Answer("crash|hang", where=r"\btokenize\b", message=("SIGKILL|killed|died|dead",)),
        stop_after=("shard 7 is large", 70),
        exit_code=STOPPED,
        cores=ASLEEP,
        startup_s=2,
    ),
    Job(
        "launcher_with_stuck_child",
        Answer("hang", where="await_coordinator"),
        torch=False,
        stop_after=("waiting for the coordinator", 70),
        exit_code=STOPPED,
        cores=ASLEEP,
        startup_s=2,
    ),
    Job(
        "deadlock_after_errors",
        Answer("hang", where="flush_statistics"),
        torch=False,
        stop_after=("flushing", 15),
        exit_code=STOPPED,
        cores=ASLEEP,
        startup_s=2,
    ),
    Job(
        "mismatched_collectives",
        Answer("hang", message=("barrier", "all_?reduce")),
        ranks=2,
        exit_code=1,
        cores=ASLEEP,
        startup_s=10,
    ),
]

DEATHS = [
    Job(
        "segfault",
        Answer("crash", where="fused_op", message=("SIGSEGV",)),
        exit_code=128 + signal.SIGSEGV,
    ),
    Job(
        "one_rank_raises",
        Answer("crash", where="check_labels", message=("ValueError",), avoids="So did", rank=1),
        ranks=2,
        exit_code=1,
        cores=ALONE,
        startup_s=10,
    ),
    Job(
        "loader_worker_aborts",
        Answer("crash", where="decode_jpeg", message=("SIGABRT",), avoids="So did"),
        exit_code=1,
    ),
    Job(
        "two_different_errors",
        Answer("crash", where="parse_row", message=("KeyError",), avoids="So did"),
        torch=False,
        exit_code=1,
        cores=ASLEEP,
        startup_s=2,
    ),
]


def simulated(name, answer=None, **settings):
    """A scenario of tests/simgpu/plans.py. It runs alone, since a rank that waits takes a core."""
    return Job(name, answer, gpu="simulator", cores=ALONE, **settings)


def true_share(activity):
    """The finding's share is within 5 points of the simulator's own account of the first GPU."""
    return {"share": Measured(activity, margin=0.05)}


SLOW_RANK = Answer("straggler", rank=1, evidence=true_share("wait"))
ABSENT_RANK = Answer("hang", where="stand_still", message=("all_reduce",), rank=1)
ON_THE_SIMULATOR = [
    simulated("slow_gpu", SLOW_RANK),
    simulated("slow_gpu_item", SLOW_RANK),
    simulated("slow_ring", SLOW_RANK),
    simulated("slow_fsdp", SLOW_RANK),
    simulated("slow_link", Answer("communication", evidence=true_share("transfer"))),
    simulated("starved", Answer("input_bound", evidence=true_share("idle"))),
    simulated("launch_bound", Answer("launch_bound", evidence=true_share("idle"))),
    simulated("absent_rank", ABSENT_RANK),
    simulated("absent_rank_without_torch", Answer("hang", rank=1), torch=False),
    simulated("absent_until_timeout", ABSENT_RANK, exit_code=1),
    simulated("idle_then_killed", Answer("crash")),
]

# Incidents that were written only once the diagnosis was done. Their score is also given apart.
HELD_OUT = [
    Job(
        "lightning_rewrites_its_log",  # a gradual change is seen only some time after it begins
        Answer(
            "slowdown",
            where="rewrite_journal",
            evidence={"step": Between(190, 280), "change_percent": Between(40, 1000)},
        ),
        startup_s=9,
    ),
    Job(
        "jax_static_learning_rate",
        Answer(
            "recompilation",
            says=("apply_momentum",),
            evidence={"function": "apply_momentum", "count": Between(69, 71)},
        ),
        startup_s=4,
    ),
    Job(
        "trainer_collator_scans_vocabulary",
        Answer("input_bound", where="is_word_start"),
        startup_s=9,
    ),
    Job(
        "trainer_collects_by_hand",
        Answer("slow_step", message=(r"garbage|gc\.collect",)),
        startup_s=9,
    ),
    Job(
        "rank_blocks_on_full_queue",
        Answer("hang", where="enqueue_preview", rank=0),
        ranks=2,
        stop_after=("the previews are backed up", 15),
        exit_code=1,  # torchrun's, when it is told to end
        cores=ASLEEP,
        startup_s=10,
    ),
    Job(
        "mapped_corpus_truncated",
        Answer("crash", where="copy_window", message=("SIGBUS|bus error",), avoids="So did"),
        exit_code=1,
    ),
    Job(
        "hook_hoards_activations",
        Answer(
            "memory_growth",
            evidence={"bytes_per_step": near(1.57 * MB, MB / 2), "phase": "training|forward"},
        ),
    ),
    Job(
        "checksum_threads_take_the_core",
        Answer("cpu_starved", says=("threads",), evidence={"cause": "threads"}),
        cores=ALONE,
    ),
    Job(
        "compressed_checkpoints", Answer("slow_step", message=("checkpoint",), seconds=SAVING_TIME)
    ),
    Job("registry_never_answers", Answer("slow_start", where="check_for_newer"), cores=ASLEEP),
]


def server(name, answer=None, **how):
    return Job(name, answer, **{"torch": False, "startup_s": 2} | how)


SERVERS = [
    server(
        "server_sync_client",
        Answer(
            "blocked_loop",
            where="fetch_profile",
            evidence={"longest_s": Between(0.25, 1), "delayed": Between(10, 500)},
        ),
        asgi=True,
    ),
    server(
        "server_freezes_without_ranges",
        Answer(
            "blocked_loop",
            where="rebuild_index|compute",
            evidence={"count": near(3, 0), "longest_s": Between(1.9, 3)},
        ),
    ),
    server(
        "server_slow_route",
        Answer(
            "slow_step", where="ask_ranker", message=(r"route=/search/\{term\}",), avoids="cats"
        ),
        asgi=True,
    ),
    server(
        "server_lock_convoy",
        Answer("slowdown", where="async with lock", message=("reload_token",), avoids="more load"),
    ),
    server(
        "server_full_pool",
        Answer("slowdown", where="write_export", message=("pool",), avoids="more load"),
    ),
    server(
        "server_thread_holds_the_gil", Answer("slowdown", where="count_words", message=("GIL",))
    ),
    server("server_slower_code", Answer("slowdown", where="validate_schema", avoids="more load")),
    server("server_more_load", Answer("slowdown", message=("more load",))),
    server(
        "server_tasks_deadlock",
        Answer("hang", where="async with second"),
        exit_code=STOPPED,
        stop_after=("stuck", 8),
        cores=ASLEEP,
    ),
    server(
        "server_blocks_on_a_lock",
        Answer("hang", where="update_registry"),
        exit_code=STOPPED,
        stop_after=("stuck", 8),
        cores=ASLEEP,
    ),
]

HEALTHY = [
    server("healthy_server_bursts"),
    server("healthy_web_server", asgi=True),
    server("healthy_idle_server", cores=ASLEEP),
    Job("healthy_trainer"),
    Job("healthy_lightning"),
    Job("healthy_fsdp", ranks=2, cores=ALONE, startup_s=10),
    Job("healthy_ddp", ranks=2, cores=ALONE, startup_s=10),
    Job("healthy_jax", startup_s=4),
    Job("healthy_compile", startup_s=12),
    Job("healthy_epochs"),
    Job("healthy_varying_lengths"),
    Job("healthy_accumulation"),
    Job("healthy_scaler"),
    Job("healthy_cache_fills"),
    Job("healthy_pool", torch=False, cores=ASLEEP, startup_s=2),
    simulated("log_every_5"),
    simulated("overlapped_loading"),
    simulated("fsdp"),
    simulated("graphed"),
]

JOBS = [
    *SLOWDOWNS,
    *RECOMPILATIONS,
    *CONTENTION,
    *WASTED_TIME,
    *LOADERS,
    *MEMORY,
    *HANGS,
    *DEATHS,
    *SERVERS,
    *ON_THE_SIMULATOR,
    *HELD_OUT,
    *HEALTHY,
]
