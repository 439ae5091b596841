"""Prints a bench record, or a comparison of two."""

from modelfleet.cli.terminal import plain, say, show_table
from modelfleet.measure.bench.comparison import Figure, RecordComparison
from modelfleet.measure.bench.record import BenchRecord
from modelfleet.measure.wording import UNKNOWN, bytes_text, number_text, seconds_text, share_text

_FIGURES = {
    "outputTokensPerSecond": ("Output tokens/s", number_text),
    "outputTokensPerSecondPerUser": ("Output tokens/s a user", number_text),
    "requestsPerSecond": ("Requests/s", number_text),
    "ttftSeconds": ("First token", seconds_text),
    "tpotSeconds": ("Per token", seconds_text),
    "interTokenSeconds": ("Between tokens", seconds_text),
    "endToEndSeconds": ("End to end", seconds_text),
    "withinSlo": ("Within the SLO", share_text),
    "errors": ("Errors", number_text),
    "timeouts": ("Time-outs", number_text),
    "peakKvUtilization": ("Peak KV cache", share_text),
    "peakMemoryBytes": ("Peak host memory", bytes_text),
    "peakGpuMemoryBytes": ("Peak GPU memory", bytes_text),
}
_NOTABLE_CHANGE = 0.05


def show_record(record: BenchRecord) -> None:
    setup, document = record.setup, record.to_json()
    say(f"{record.served_model} at {record.workload}, for {seconds_text(record.duration_seconds)}", "bold")
    say(", ".join(filter(None, [setup.model, setup.precision, setup.engine, setup.hardware])))
    say(
        f"maxNumSeqs {setup.max_num_seqs or UNKNOWN}, "
        f"maxNumBatchedTokens {setup.max_num_batched_tokens or UNKNOWN}; a request had "
        f"{number_text(record.mean_prompt_tokens)} tokens in and {number_text(record.mean_output_tokens)} out"
    )
    columns = ["p50", "p95", "p99", "mean"]
    show_table(
        ["Latency", *columns],
        [
            [label, *(seconds_text((document[key] or {}).get(column)) for column in columns)]
            for key, (label, text) in _FIGURES.items()
            if text is seconds_text
        ],
    )
    bound = " (an upper bound: the server was saturated)" * record.upper_bound
    within = f"{share_text(record.within_slo)} ({record.slo})" if record.slo else "no SLO given"
    rows = {
        "Output tokens/s": plain(number_text(record.output_tokens_per_second) + bound, "bold"),
        "Output tokens/s a user": plain(number_text(record.output_tokens_per_second_per_user)),
        "Requests/s": plain(number_text(record.requests_per_second)),
        "Within the SLO": plain(within),
        "Requests": plain(
            f"{record.completed} completed, {record.errors} errors, {record.timeouts} time-outs, "
            f"{record.cancelled} cancelled",
            "red" * bool(record.errors or record.timeouts),
        ),
        "Peak KV cache": plain(share_text(record.peak_kv_utilization)),
        "Peak memory": plain(
            f"host {bytes_text(record.peak_memory_bytes)}, GPU {bytes_text(record.peak_gpu_memory_bytes)}"
        ),
        "Prefix hit rate": plain(share_text(record.prefix_hit_rate)),
    }
    show_table(["", ""], rows.items(), text_columns=2)
    for message, count in record.failures.items():
        say(f"{count} x {message}", "red")
    say()
    if record.binding_limit:
        say(f"Binding limit: {record.binding_limit} ({record.binding_limit_evidence}).", "bold")
        say(record.binding_limit_remedy or "")
    else:
        say("Binding limit: unknown, as no engine's metrics were read. Give --service or --metrics-url.")


def show_comparison(comparison: RecordComparison) -> None:
    if comparison.differences:
        rows = [[one.name, one.before, one.after] for one in comparison.differences]
        show_table(["Differs", "Before", "After"], rows, text_columns=3)
    else:
        say("No known setting differs, so the changes below are the noise between runs.")
    figures = [one for one in comparison.figures if (one.before, one.after) != (None, None)]
    show_table(
        ["", "Before", "After", "Change"],
        [
            [*_cells(one), plain("" if one.change is None else f"{one.change:+.1%}", _colour(one))]
            for one in figures
        ],
    )


def _cells(figure: Figure) -> list[str]:
    key, _, percentile = figure.name.partition(".")
    label, text = _FIGURES[key]
    return [f"{label} {percentile}".strip(), text(figure.before), text(figure.after)]


def _colour(figure: Figure) -> str:
    if figure.change is None or abs(figure.change) < _NOTABLE_CHANGE or figure.name.startswith("peak"):
        return ""
    more_is_better = "PerSecond" in figure.name or figure.name == "withinSlo"
    return "green" if (figure.change > 0) == more_is_better else "red"
