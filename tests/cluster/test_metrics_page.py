"""docs/reference/metrics.md and docs/reference/cluster.md, checked against what real processes serve."""

import re
import subprocess
import urllib.request

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.programs import ROOT, program
from tests.harness import loader_host, start
from trainer.reporting.diagnosis import CAUSES

JOB = ("tests.cluster.bottleneck_job:job", "--job.step_seconds", 0.02, "--metrics.port", 0)
# The labels of metrics that have no series without a GPU, a slow host, a mirror or a fault.
EMPTY = {"trainer_device_memory_bytes": set(), "trainer_mfu_ratio": set(), "trainer_host_slowdown": {"host"}}
EMPTY |= {f"trainer_mirror_{name}": set() for name in ("step", "lag_seconds", "failing")}
EMPTY |= {
    "trainer_replica_differences_total": {"differing_rank"},
    "trainer_frozen_rank": {"frozen_rank", "host"},
}


def table(*headings):
    """The cells of each row under these headings of docs/reference/metrics.md, by the name in its first."""
    page = (ROOT / "docs/reference/metrics.md").read_text()
    sections = dict(one.split("\n", 1) for one in page.split("\n## "))
    rows = re.findall(r"^\| `(\w+)` \|(.*)\|$", "".join(sections[one] for one in headings), re.MULTILINE)
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in rows}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The text that a rank and a loader host serve, in mid-run."""
    host = loader_host(*JOB)
    options = ["--steps", 10**6, "--report.every", 2, "--checkpoint.every", 2, "--device", "cpu"]
    run = start(*JOB, *options, "--loaders.connect", host.address, "--out", tmp_path_factory.mktemp("run"))
    try:
        url = run.wait_for(re.compile(r"metrics at (\S+)\n"))[1]
        run.wait_for("step 6/")  # the second save has waited for the first
        return [urllib.request.urlopen(one).read().decode() for one in (url, host.url)]
    finally:
        run.end()
        host.end()


def test_the_page_lists_every_metric_with_its_labels(served):
    found = {}
    for family in text_string_to_metric_families("".join(served)):
        name = family.name + "_total" * (family.type == "counter")
        if not name.startswith("process_"):
            found[name] = set(family.samples[0].labels) - {"rank"} if family.samples else EMPTY[name]
    listed = table("Ranks", "Loader hosts")
    assert {name: set(re.findall(r"\w+", labels)) for name, (labels, _) in listed.items()} == found


def test_promtool_finds_no_fault_in_them(served):
    for text in served:
        subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, check=True)


def test_alerts_and_dashboards_name_only_metrics_that_exist():
    files = [ROOT / "docker/prometheus/alerts.yaml", *ROOT.glob("docker/grafana/dashboards/*.json")]
    named = set(re.findall(r"\b(?:trainer|loader)_\w+", "".join(path.read_text() for path in files)))
    assert named <= set(table("Ranks", "Loader hosts"))


def test_the_page_lists_every_alert_and_cause():
    rules = yaml.safe_load((ROOT / "docker/prometheus/alerts.yaml").read_text())["groups"][0]["rules"]
    assert {name: cells[1] for name, cells in table("Alerts").items()} == {
        rule["alert"]: rule.get("for", "") for rule in rules
    }
    assert tuple(table("The diagnosis")) == CAUSES


def test_the_cluster_page_lists_every_variable():
    files = [*ROOT.glob("docker/compose*.yaml"), ROOT / "launch/slurm.sbatch"]
    used = re.findall(r"\$\{(STOKER_\w+)", "".join(path.read_text() for path in files))
    assert set(re.findall(r"STOKER_\w+", (ROOT / "docs/reference/cluster.md").read_text())) == set(used)
