"""Compares a capture of kernels with the job's own torch.profiler run of as many steps."""

from ..job import profctl_rows

TIME_TOLERANCE = 0.1  # the GPU's clock may differ between the two
MIN_ATTRIBUTED_SHARE = 0.9  # of the kernels' time, which layers and the optimizer must have


def run(check):
    result, _ = check.run_recorded("captured", "captured")
    for line in result["message"][1:2]:
        check.note(line)
    check.note(f"afterwards, a launch-bound step takes {result['slowdown']:.2f} times as long")
    if not result["paths"]:
        check.expect(False, f"no capture: {' '.join(result['message'][1:])}")
        return
    rows, own = profctl_rows("stats", *result["paths"], "--by", "kernel"), result["own"]
    count, ms = (sum(row[key] for row in rows) for key in ("count", "total_ms"))
    check.expect(
        count == own["count"] and abs(ms / own["ms"] - 1) <= TIME_TOLERANCE,
        f"{count} kernels and copies in {ms:.2f} ms, against {own['count']} in {own['ms']:.2f} ms",
    )
    scopes = profctl_rows("stats", *result["paths"], "--by", "scope")
    named = (row for row in scopes if row["category"] in ("operator", "optimizer"))
    share = sum(row["kernel_self_ms"] or 0 for row in named) / ms
    check.expect(
        share >= MIN_ATTRIBUTED_SHARE, f"layers and the optimizer have {share:.1%} of that"
    )
