"""`modelfleet status`."""

from typing import TYPE_CHECKING, Annotated

import typer

from modelfleet.cli import load_options as load
from modelfleet.cli import terminal
from modelfleet.cli.plan import PlanFormat
from modelfleet.cli.terminal import OutputOption
from modelfleet.cli.values import ValuesOption, read_values
from modelfleet.measure.wording import UNKNOWN, number_text, seconds_text, share_text

if TYPE_CHECKING:
    from rich.text import Text

    from modelfleet.measure.bench.record import Objective
    from modelfleet.measure.status.numbers import Numbers

_POD_SECONDS = 5
_PROMETHEUS_SECONDS = 300


def status(
    service: Annotated[str | None, typer.Argument(help="Default: every service.")] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Default: all, or for one service the context's.")
    ] = None,
    prometheus: Annotated[
        str | None, typer.Option(metavar="URL", help="Default: read the pods, through the API server.")
    ] = None,
    window: Annotated[float | None, load.time_option("Default: 5s, or 5m with Prometheus.")] = None,
    values: ValuesOption = None,
    output: OutputOption = PlanFormat.text,
) -> None:
    """Show each service's latency, prefix hits, KV and GPU use, queue and cost, and what holds it back."""
    from modelfleet.api.settings import Settings
    from modelfleet.decide.holdings import holdings_of
    from modelfleet.hardware.cards import Catalogue
    from modelfleet.measure.cluster import logged_in
    from modelfleet.measure.status.from_pods import watch_pods
    from modelfleet.measure.status.inventory import Inventory, installed_settings, take_inventory
    from modelfleet.measure.status.numbers import numbers_of

    seconds = window or (_PROMETHEUS_SECONDS if prometheus else _POD_SECONDS)
    given = values and read_values(values)

    async def read() -> "tuple[Inventory, list[Numbers]]":
        async with logged_in() as kube:
            fleet = await take_inventory(kube, namespace, service)
            if not fleet.services:
                return fleet, []
            settings = given or await installed_settings(kube)
            if prometheus:
                from modelfleet.measure.status.from_prometheus import query_prometheus

                seen = await query_prometheus(prometheus, fleet, seconds)
            else:
                with terminal.progress(f"Watching for {seconds:g} s", None):
                    seen = await watch_pods(kube, fleet, seconds)
        catalogue = Catalogue(settings or Settings())
        rows = [
            numbers_of(
                one, holdings_of(fleet.pods[one.key], fleet.revisions[one.key], catalogue), seen[one.key]
            )
            for one in fleet.services
        ]
        if any(row.gpus and row.cost_per_hour is None for row in rows):
            cause = (
                "a card has no price in"
                if settings
                else "you may not read the chart's values. Give --values with"
            )
            fleet.notes.append(f"Cost is unknown, as {cause} gpus.prices.")
        return fleet, rows

    load.allow_many_connections()
    fleet, rows = terminal.run(read())
    if output == PlanFormat.json:
        services = [row.model_dump(mode="json", by_alias=True) for row in rows]
        source = "prometheus" if prometheus else "pods"
        document = {"source": source, "windowSeconds": seconds, "services": services, "warnings": fleet.notes}
        terminal.show_json({"version": 1} | document)
    elif rows:
        show_fleet(rows, [one.slo for one in fleet.services], seconds)
    else:
        terminal.say(f"There is no InferenceService in {namespace or 'this cluster'}.")
    terminal.warn(fleet.notes)


def show_fleet(rows: "list[Numbers]", slos: "list[Objective]", seconds: float) -> None:
    def name(row: "Numbers") -> str:
        return f"{row.namespace}/{row.name}{'*' * row.since_start}"

    def cell(text: str, is_bad: bool = False) -> "Text":
        return terminal.plain(text, "dim" if text == UNKNOWN else "bold red" * is_bad)

    def latency(took: float | None, most: float | None) -> "Text":
        is_over = bool(took and most and took > most)
        return cell(seconds_text(took) + "!" * is_over, is_over)

    terminal.show_table(
        ["Service", "First token\np99", "Per token\np99", "Prefix\nhits", "KV", "GPU", "Queue", "Timed\nout"],
        [
            [
                name(row),
                latency(row.ttft_p99_seconds, slo.ttft_seconds),
                latency(row.tpot_p99_seconds, slo.tpot_seconds),
                *(
                    cell(share_text(share))
                    for share in (row.prefix_hit_rate, row.kv_utilization, row.gpu_utilization)
                ),
                cell(number_text(row.queue_length and round(row.queue_length, 1))),
                cell(share_text(row.timeout_rate), bool(row.timeout_rate)),
            ]
            for row, slo in zip(rows, slos, strict=True)
        ],
    )
    terminal.show_table(
        [
            "Service",
            "State",
            "Held\nback by",
            "Ready",
            "GPUs",
            "Cost\nan hour",
            "Cost\na request",
            "Cost a\n1M tokens",
        ],
        [
            [
                name(row),
                cell(row.state or UNKNOWN, row.state not in ("Ready", "ScaledToZero")),
                cell(row.binding_limit or UNKNOWN),
                f"{row.ready_replicas}/{row.desired_replicas or 0}",
                str(row.gpus),
                *(
                    cell(number_text(c))
                    for c in (row.cost_per_hour, row.cost_per_request, row.cost_per_million_tokens)
                ),
            ]
            for row in rows
        ],
        text_columns=3,
    )
    keys = [
        [name(row), use.key or "(none)", share_text(use.share)]
        + [
            cell(number_text(figure))
            for figure in (use.requests, use.tokens, use.cost_per_hour, use.cost_per_request)
        ]
        for row in rows
        for use in row.keys
    ]
    if any(use.key for row in rows for use in row.keys):
        header = ["Service", "API key", "Share", "Requests", "Tokens", "Cost\nan hour", "Cost\na request"]
        terminal.show_table(header, keys, text_columns=2)
    terminal.say()
    for row in rows:
        if row.binding_limit and (row.binding_limit != "arrivals" or len(rows) == 1):
            terminal.say(
                f"{row.namespace}/{row.name}: {row.binding_limit_evidence}. {row.binding_limit_remedy}"
            )
    legend = f"Over the last {seconds:g} s. ! is over the SLO."
    if any(row.since_start for row in rows):
        legend += (
            " * No request ended then, so latency, hits, time-outs and unit costs are since its pods started."
        )
    terminal.say(legend, "dim")
