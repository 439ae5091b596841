"""Writes a sweep as one HTML file, with no script and nothing to fetch."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import cycle

import yaml

from modelfleet.measure.bench.record import BenchRecord
from modelfleet.measure.tune.knee import NOISE, WITHIN_SLO, Tuning, TuningTrial, is_inside
from modelfleet.measure.tune.plot import Line, Point, marker, plot
from modelfleet.measure.wording import UNKNOWN, number_text, seconds_text, share_text

COLUMNS = ("Tokens/s", "First token p99", "Per token p99", "In SLO", "Failed", "Held back by")

# These can be told apart with the commoner kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: white; max-width: 1100px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.6em; margin-bottom: 0 } h2 { font-size: 1.15em; margin: 1.6em 0 .3em }
.verdict { border-left: 5px solid #009e73; background: #eef8f4; padding: .7em 1em; font-weight: 600 }
.verdict.none { border-color: #c0392b; background: #fcf0ee }
pre { background: #f3f5f7; padding: .7em 1em; overflow-x: auto }
.quiet { color: #56616f } .legend span { margin-right: 1.3em; white-space: nowrap; display: inline-block }
.plots { display: grid; gap: 1em; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)) }
svg text { font-size: 12px; fill: #3c4654 } .key { width: 14px; vertical-align: -2px }
.grid { stroke: #0000001c } .outside { fill: #fcf0ee } .slo { stroke: #c0392b; stroke-dasharray: 5 3 }
.knee { fill: none; stroke: #1c2430 }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; white-space: nowrap }
th, td { text-align: right; padding: .2em .7em; font-variant-numeric: tabular-nums }
th:first-child, .left { text-align: left } td.fault { white-space: normal; text-align: left }
tbody { border-top: 1px solid #ccd2da } tbody.picked { background: #eef8f4 } .miss { color: #b03020 }
"""


def cells(run: BenchRecord) -> list[str]:
    return [
        number_text(run.output_tokens_per_second),
        seconds_text(run.ttft_seconds.p99 if run.ttft_seconds else None),
        seconds_text(run.tpot_seconds.p99 if run.tpot_seconds else None),
        share_text(run.within_slo),
        str(run.errors + run.timeouts),
        run.binding_limit or UNKNOWN,
    ]


def _marks(tuning: Tuning, trial: TuningTrial) -> str:
    names = [
        name
        for name, limits in (("current", tuning.current), ("knee", tuning.knee))
        if limits == trial.limits
    ]
    return f" ({', '.join(names)})" if names else ""


def row_name(tuning: Tuning, trial: TuningTrial) -> str:
    return f"{trial.limits.max_num_seqs} / {trial.limits.max_num_batched_tokens}{_marks(tuning, trial)}"


def patch_yaml(tuning: Tuning) -> str:
    return yaml.safe_dump(tuning.patch, sort_keys=False)


def html_report(tuning: Tuning) -> str:
    title = escape(f"Tuning {tuning.service}")
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style>\n<h1>{title}</h1>\n"
        + "\n".join(_body(tuning))
        + "\n</html>\n"
    )


def _body(tuning: Tuning) -> Iterator[str]:
    first = next(run for trial in tuning.trials for run in trial.runs.values())
    setup = first.setup
    facts = [
        setup.model,
        setup.revision and setup.revision[:12],
        setup.precision,
        setup.hardware,
        setup.engine,
    ]
    yield _paragraph(" · ".join(filter(None, [*facts, first.started_at])), "quiet")
    yield _paragraph(tuning.verdict, "verdict" if tuning.knee else "verdict none")
    if tuning.patch:
        yield f"<pre>{escape(patch_yaml(tuning))}</pre>"
    yield from (_paragraph(warning, "miss") for warning in tuning.warnings)

    budget = tuning.current.max_num_batched_tokens
    by_sequences = [trial for trial in tuning.trials if trial.limits.max_num_batched_tokens == budget]
    yield from _section(
        tuning, f"Sequence limit, at a budget of {budget} tokens", by_sequences, "max_num_seqs"
    )
    if len(by_sequences) < len(tuning.trials):
        count = tuning.trials[-1].limits.max_num_seqs
        by_budget = [trial for trial in tuning.trials if trial.limits.max_num_seqs == count]
        yield from _section(
            tuning, f"Token budget, at {count} sequences", by_budget, "max_num_batched_tokens"
        )
    yield from _table(tuning)
    yield "<h2>Method</h2>"
    yield _paragraph(
        f"One replica, with {number_text(first.mean_prompt_tokens)} prompt and "
        f"{number_text(first.mean_output_tokens)} output tokens a request. The SLO is {tuning.slo}, for "
        f"{WITHIN_SLO:.0%} of requests. The knee meets it at the target load and has the most throughput "
        f"inside it. Throughputs within {NOISE:.0%} count as equal. Then saturated throughput decides, where "
        "streams keep the SLO's pace, and then the least change. Saturated throughput is an upper bound."
    )
    yield _paragraph(f"Timing: {first.timing_includes}")


def _paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{escape(text)}</p>'


def _section(tuning: Tuning, heading: str, trials: Sequence[TuningTrial], swept: str) -> Iterator[str]:
    ordered = sorted(
        (trial for trial in trials if trial.runs), key=lambda trial: getattr(trial.limits, swept)
    )
    coloured = list(zip(ordered, cycle(_COLOURS), strict=False))
    yield f'<h2>{heading}</h2><p class="legend">'
    for trial, colour in coloured:
        name = f"{getattr(trial.limits, swept)}{_marks(tuning, trial)}"
        yield f'<span><b style="color:{colour}">━━</b> {name}</span>'
    yield '</p><div class="plots">'
    for field, label in (("ttft_seconds", "p99 first token"), ("tpot_seconds", "p99 time per token")):
        lines = [Line(colour, list(_points(tuning, trial, field))) for trial, colour in coloured]
        yield plot(lines, label, getattr(tuning.slo, field))
    levels = "".join(
        f"<span>{marker(level)} {level} load</span>" for level in ("low", "target", "saturating")
    )
    ring = "<span>ringed: the knee</span>" * any(trial.limits == tuning.knee for trial in ordered)
    yield f'</div><p class="legend quiet">{levels}<span>hollow: outside the SLO</span>{ring}</p>'


def _points(tuning: Tuning, trial: TuningTrial, field: str) -> Iterator[Point]:
    for level, run in trial.runs.items():
        if spread := getattr(run, field):
            rate = run.output_tokens_per_second
            hint = f"{trial.limits}; {run.workload}: {number_text(rate)} tokens/s, {seconds_text(spread.p99)}"
            is_knee = trial.limits == tuning.knee and run is trial.best_run
            yield Point(level, spread.p99, rate, is_inside(run), is_knee, hint)


def _table(tuning: Tuning) -> Iterator[str]:
    header = "".join(f"<th>{name}</th>" for name in COLUMNS)
    yield '<h2>Every run</h2><div class="scroll"><table>'
    yield f'<thead><tr><th>Sequences / tokens</th><th class="left">Load</th>{header}</tr></thead>'
    for trial in tuning.trials:
        rows = [
            f'<td class="left">{level}: {escape(str(run.workload))}</td>'
            + "".join(
                f'<td class="{"miss" * (name == "In SLO" and not is_inside(run))}">{escape(cell)}</td>'
                for name, cell in zip(COLUMNS, cells(run), strict=True)
            )
            for level, run in trial.runs.items()
        ]
        if trial.error:
            rows.append(f'<td class="fault miss" colspan="{1 + len(COLUMNS)}">{escape(trial.error)}</td>')
        name = row_name(tuning, trial)
        yield f'<tbody class="{"picked" * (trial.limits == tuning.knee)}">'
        yield f'<tr><th rowspan="{len(rows)}">{name}</th>'
        yield "</tr><tr>".join(rows) + "</tr></tbody>"
    yield "</table></div>"
