"""The dashboards, as code. After a change, run: python docker/grafana/generate.py"""

import re
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

SOURCE = styles.DataSourceRef(type_val="prometheus", uid="prometheus")
WINDOW = "[$__rate_interval]"
COMPUTE = 'phase=~"forward|backward|update"'
ADVICE = {
    "compute": ("Compute-bound: nothing to change", "green"),
    "loaders": ("Too few loaders: add some", "orange"),
    "permits": ("Too few permits: raise --queue.size", "orange"),
    "partitions": ("Too few partitions: see stoker status", "orange"),
    "network": ("Slow network: see stoker status", "orange"),
    "straggler": ("One rank holds the others up", "orange"),
    "host": ("Python holds the GPU up: try --cuda_graphs", "orange"),
}


def query(expression: str, legend: str = "") -> prometheus.Dataquery:
    """Adds a `job` label filter to every metric in the expression: the chosen run, or its loader hosts."""

    def confine(metric: re.Match[str]) -> str:
        job = 'job="$fleet"' if metric[1].startswith("loader") else 'job="$run"'
        return f"{metric[1]}{{{', '.join(filter(None, [job, metric[2]]))}}}"

    expression = re.sub(r"\b((?:trainer|loader)_\w+|ALERTS)(?:\{(.*?)\})?", confine, expression)
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).legend_format(legend or "__auto")


def number(title: str, target: prometheus.Dataquery, unit: str = "none", span: int = 4) -> stat.Panel:
    """Shows the last value in the time range, so that a run that has ended still shows how it ended."""
    panel = stat.Panel().title(title).datasource(SOURCE).with_target(target.ref_id("A")).unit(unit)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    panel.graph_mode(styles.BigValueGraphMode.NONE).color_mode(styles.BigValueColorMode.NONE)
    return panel.span(span).height(3)


def graded(panel: stat.Panel, start: str, *steps: tuple[float, str]) -> stat.Panel:
    levels = [models.Threshold(value, color) for value, color in [(None, start), *steps]]
    thresholds = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(levels)
    return panel.thresholds(thresholds).color_mode(styles.BigValueColorMode.BACKGROUND)


def named(title: str, expression: str) -> stat.Panel:
    """Shows the label `name` of each series in red, or a green "None"."""
    none = 'label_replace(0 * count(trainer_steps_total), "name", "None", "", "")'
    panel = number(
        title, query(f"max by (name) ({expression}) or on () {none}", "{{name}}").instant(), span=6
    )
    return graded(panel, "green", (1, "red")).text_mode(styles.BigValueTextMode.NAME).no_value("No run")


def graph(title: str, unit: str, *targets: prometheus.Dataquery, span: int = 8) -> timeseries.Panel:
    panel = timeseries.Panel().title(title).datasource(SOURCE).unit(unit).span(span).height(8)
    for name, target in zip("ABCD", targets, strict=False):
        panel.with_target(target.ref_id(name))
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    return panel.legend(legend.placement(styles.LegendPlacement.BOTTOM))


def shares(title: str, target: prometheus.Dataquery, span: int = 8) -> timeseries.Panel:
    stacked = common.StackingConfig().mode(styles.StackingMode.NORMAL)
    return graph(title, "percentunit", target, span=span).stacking(stacked).fill_opacity(60).min(0).max(1)


def verdict() -> list[stat.Panel]:
    """The top row of both dashboards: the run's health, its bottleneck, and what to change."""
    healthy = 'label_replace(0 * count(trainer_steps_total), "alertname", "Healthy", "", "")'
    firing = query(f'max by (alertname) (ALERTS{{alertstate="firing"}}) or on () {healthy}', "{{alertname}}")
    health = graded(number("Health", firing.instant(), span=6), "green", (1, "red"))

    # A cause becomes a number because Grafana maps values to text, and not labels.
    code = " + ".join(f'{n} * max(trainer_diagnosis{{cause="{cause}"}})' for n, cause in enumerate(ADVICE, 1))
    texts = {str(n): models.ValueMappingResult(*advice) for n, advice in enumerate(ADVICE.values(), 1)}
    diagnosis = graded(number("Diagnosis", query(f"({code}) > 0"), span=10), "text")

    wait = query(f"max(rate(trainer_data_wait_seconds_total{WINDOW}))")
    return [
        health.text_mode(styles.BigValueTextMode.NAME).no_value("No run"),
        diagnosis.mappings([models.ValueMap(texts)]).no_value("No report yet"),
        graded(number("Waiting for data", wait, "percentunit"), "green", (0.05, "orange"), (0.2, "red")),
        number("Loaders to add", query("max(trainer_missing_loaders)")),
    ]


def run_panels() -> list[Any]:
    def reported(pattern: str) -> prometheus.Dataquery:
        return query(f"max by (name) (trainer_reported{{{pattern}}})", "{{name}}")

    left = (
        "(max(trainer_target_steps) - max(trainer_steps_total)) / (max(deriv(trainer_steps_total[2m])) > 0)"
    )
    shown_elsewhere = "(valid|time)/.*|train/(loss|lr|epoch|.*gradient_norm|skipped_steps|mfu)|.*_per_second"
    progress = (
        f"sum(rate(trainer_phase_seconds_total{{{COMPUTE}}}[2m]))"
        " / sum(rate(trainer_phase_seconds_total[2m]))"
        " * (1 - max(rate(trainer_skipped_steps_total[2m]) / (rate(trainer_steps_total[2m]) > 0)))"
    )
    return [
        *verdict(),
        number("Step", query("max(trainer_steps_total)"), "locale"),
        number("Epoch", query("max(trainer_epoch)")),
        number("Time left", query(f"{left} >= 0"), "dtdurations"),
        number("Time making progress", query(progress), "percentunit").description(
            "The share of wall time spent in forward, backward and update, on steps that were not skipped."
        ),
        number(
            "Checkpoint age", query("time() - max(trainer_checkpoint_timestamp_seconds > 0)"), "dtdurations"
        ).no_value("None yet"),
        number("Restarts", query("max(trainer_restarts_total)")),
        number("Goodput", query("min(trainer_goodput_ratio)"), "percentunit").description(
            "The share of the run's time that no fault has taken, by a pause or by steps taken again."
        ),
        number("Recoveries", query("max(trainer_recoveries_total)")).description(
            "Restarts that the run has made by itself, after a lost rank or a replica that differed."
        ),
        number("Steps lost", query("max(trainer_lost_steps_total)"), "locale"),
        named(
            "Ranks whose replicas have differed",
            'label_join(trainer_replica_differences_total, "name", "", "differing_rank")',
        ),
        named(
            "Frozen ranks, and their hosts",
            'label_join(trainer_frozen_rank, "name", " on ", "frozen_rank", "host")',
        ),
        graph(
            "Loss", "none", query("max(trainer_loss)", "train/loss"), reported('name="valid/loss"'), span=12
        ),
        shares(
            "Where the time goes",
            query(f"avg by (phase) (rate(trainer_phase_seconds_total{WINDOW}))", "{{phase}}"),
            span=12,
        ),
        graph("Validation", "none", reported('name=~"valid/.*"')),
        graph("Learning rate", "sci", query("max(trainer_learning_rate)", "rate")),
        graph(
            "Gradient norm",
            "none",
            query("max(trainer_gradient_norm)", "norm"),
            reported('name="train/max_gradient_norm"'),
        ),
        graph(
            "Throughput, per second",
            "short",
            query(f"sum(rate(trainer_examples_total{WINDOW}))", "examples"),
            query(f"max(rate(trainer_steps_total{WINDOW}))", "steps"),
            reported('name=~".*_per_second", name!~".*/(examples|steps)_per_second"'),
        ).scale_distribution(common.ScaleDistributionConfig().type(styles.ScaleDistribution.LOG).log(10)),
        graph(
            "Skipped",
            "none",
            query("max(trainer_skipped_steps_total)", "steps"),
            query("sum(trainer_skipped_examples_total)", "examples"),
        ).min(0),
        graph("The job's own metrics", "none", reported(f'name!~"{shown_elsewhere}"')),
    ]


def feed_panels() -> list[Any]:
    def per_rank(expression: str) -> prometheus.Dataquery:
        return query(f"sum by (rank) ({expression})", "rank {{rank}}")

    def per_host(expression: str) -> prometheus.Dataquery:
        return query(expression, "{{instance}}")

    compute = f"sum by (rank) (rate(trainer_phase_seconds_total{{{COMPUTE}}}{WINDOW}))"
    built = f"sum by (instance) (rate(loader_batches_total{WINDOW}))"
    building = f"sum by (instance) (rate(loader_build_seconds_total{WINDOW}))"
    phases = query(
        f'sum by (phase) (rate(trainer_phase_seconds_total{{rank=~"$rank"}}{WINDOW}))', "{{phase}}"
    )
    # A host has a series only while it is slow. The line at 1 keeps the panel from saying "No data".
    usual = query("1 + 0 * max(trainer_slow_hosts)", "the usual host")
    fill = 'trainer_queue_batches{stream="train"} / trainer_queue_capacity_batches'
    return [
        *verdict(),
        graph("Queue fill", "percentunit", per_rank(fill)).min(0).max(1),
        graph(
            "Stragglers: compute time beyond the median rank's",
            "percentunit",
            query(f"{compute} - on () group_left quantile(0.5, {compute})", "rank {{rank}}"),
        ),
        graph("Loaders in reach", "none", per_rank("trainer_loaders")).min(0),
        graph("Batches a second, by loader host", "short", per_host(built)).min(0),
        graph("Time to build a batch", "s", per_host(f"{building} / ({built} > 0)")).min(0),
        graph(
            "Loaders' idle share",
            "percentunit",
            per_host(f"clamp_min(1 - {building} / sum by (instance) (loader_workers), 0)"),
        )
        .min(0)
        .max(1),
        graph(
            "Scaling: loader processes",
            "none",
            query("max(trainer_loaders_wanted)", "wanted by this run"),
            query("sum(loader_workers)", "on loader hosts"),
            query("sum(trainer_local_loaders)", "local"),
        ).min(0),
        graph(
            "Loader hosts",
            "none",
            query("count(loader_workers)", "up"),
            query("sum(loader_draining)", "draining"),
            query("max(trainer_slow_hosts)", "slow"),
        ).min(0),
        graph("Permits queued, by loader host", "none", per_host("loader_queued_permits")).min(0),
        graph(
            "Slow hosts: build time over the usual host's",
            "none",
            query("max by (host) (trainer_host_slowdown)", "{{host}}"),
            usual,
        ).min(0),
        graph(
            "Extra work, per second",
            "short",
            query(f"sum(rate(trainer_permits_hedged_total{WINDOW}))", "permits hedged before they were late"),
            query(f"sum(rate(trainer_permits_reissued_total{WINDOW}))", "permits reissued"),
            query(f"sum(rate(loader_probes_total{WINDOW}))", "probes"),
        ).min(0),
        graph(
            "I/O retries, per second",
            "short",
            query(f"sum(rate(trainer_io_retries_total{WINDOW}))", "for this run"),
            per_host(f"rate(loader_io_retries_total{WINDOW})"),
        ).min(0),
        graph(
            "Faults",
            "none",
            query("sum(trainer_permits_reissued_total)", "permits issued again by ranks"),
            query("sum(loader_permits_reissued_total)", "permits issued again by loader hosts"),
            query("sum(loader_restarts_total)", "loaders replaced"),
            query("sum(trainer_dropped_messages_total or loader_dropped_messages_total)", "messages dropped"),
            span=6,
        ).min(0),
        graph(
            "Bytes moved",
            "Bps",
            per_rank(f"rate(trainer_received_bytes_total{WINDOW})"),
            per_host(f"sum by (instance) (rate(loader_sent_bytes_total{WINDOW}))"),
            span=6,
        ).min(0),
        graph(
            "Cached examples, per second",
            "short",
            query(f"sum by (stream) (rate(trainer_cache_hits_total{WINDOW}))", "{{stream}} hits"),
            query(f"sum by (stream) (rate(trainer_cache_misses_total{WINDOW}))", "{{stream}} misses"),
            span=12,
        )
        .min(0)
        .no_value("No Cached data set"),
        graph(
            "Cache size",
            "bytes",
            query("max(trainer_cache_bytes)", "the largest that this run reads"),
            per_host("loader_cache_bytes"),
            span=12,
        )
        .min(0)
        .no_value("No Cached data set"),
        graph("Device memory", "bytes", per_rank("trainer_device_memory_bytes"), span=6).no_value("GPU only"),
        graph("MFU", "percentunit", per_rank("trainer_mfu_ratio"), span=6).no_value("GPU only"),
        shares("Rank $rank: time by phase", phases, span=24)
        .repeat("rank")
        .repeat_direction("h")
        .max_per_row(4),
    ]


def variable(name: str, metric: str, label: str) -> dashboard.QueryVariable:
    found = dashboard.QueryVariable(name).datasource(SOURCE).query(f"label_values({metric}, {label})")
    return found.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(models.VariableSort.NUMERICAL_ASC)


def render(name: str, panels: list[Any], *variables: dashboard.QueryVariable) -> str:
    board = dashboard.Dashboard(f"Stoker: the {name}").uid(f"stoker-{name}").tags(["stoker"]).readonly()
    board.time("now-15m", "now").refresh("5s").tooltip(models.DashboardCursorSync.CROSSHAIR)
    link = dashboard.DashboardLink("Stoker").type(models.DashboardLinkType.DASHBOARDS).tags(["stoker"])
    link.build().placement = None  # the builder's default would hide the link in a menu
    board.link(link.keep_time(True)).variables([variable("run", "trainer_steps_total", "job"), *variables])
    for index, panel in enumerate(panels, 1):
        board.with_panel(panel.id(index))
    return JSONEncoder(sort_keys=True, indent=1).encode(board.build()) + "\n"


def dashboards() -> dict[Path, str]:
    folder = Path(__file__).parent / "dashboards"
    every_rank = models.VariableOption(text="All", value="$__all")
    rank = variable("rank", 'trainer_steps_total{job="$run"}', "rank").multi(True).include_all(True)
    fleet = variable("fleet", "loader_workers", "job")
    return {
        folder / "run.json": render("run", run_panels()),
        folder / "feed.json": render("feed", feed_panels(), fleet, rank.current(every_rank)),
    }


if __name__ == "__main__":
    for path, text in dashboards().items():
        path.write_text(text)
