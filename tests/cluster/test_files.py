"""The cluster's files, checked by the programs that read them."""

import itertools
import json
import runpy
import subprocess

import pytest
import yaml

from tests.cluster.programs import ROOT, compose_services, program
from trainer.reporting.diagnosis import CAUSES

OVERRIDES = sorted(path.name for path in ROOT.glob("docker/compose.*.yaml"))
COMBINATIONS = [some for count in range(3) for some in itertools.permutations(OVERRIDES, count)]


def read(path):
    return yaml.safe_load((ROOT / "docker" / path).read_text())


@pytest.mark.parametrize(
    "command",
    [
        "hadolint docker/Dockerfile",
        "shellcheck launch/slurm.sbatch .ci/tools .ci/versions",
        "promtool check config docker/prometheus/prometheus.yaml",
        "promtool test rules docker/prometheus/alerts.test.yaml",
        "kubernetes-validate --strict -k 1.29 launch/kubernetes.yaml launch/autoscaler.yaml",
    ],
)
def test_the_linter_passes(command):
    name, *arguments = command.split()
    subprocess.run([program(name), *arguments], cwd=ROOT, check=True)


@pytest.mark.parametrize("overrides", COMBINATIONS, ids="+".join)
def test_every_combination_of_compose_files_is_sound(overrides):
    services = compose_services(*overrides)
    trainers = [service for name, service in services.items() if name.startswith("trainer")]
    assert len(trainers) == 1 + ("compose.nodes.yaml" in overrides)
    for trainer in trainers:
        environment = trainer["environment"]
        assert int(environment.get("PET_NNODES", 1)) == len(trainers)
        assert (environment["PET_NPROC_PER_NODE"] == "gpu") == ("compose.gpu.yaml" in overrides)
        assert trainer["stop_grace_period"] == "2m0s"
        assert int(environment["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) < 120
    assert services["loader"]["stop_grace_period"] == "30s"
    for name, service in services.items():
        assert service["init"]
        assert name == "keygen" or service["healthcheck"]["test"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all((ROOT / one["source"]).is_dir() for one in service["volumes"] if one["type"] == "bind")


def test_the_cuda_image_looks_for_the_driver_where_gke_mounts_it():
    stage = (ROOT / "docker/Dockerfile").read_text().partition(" AS cuda\n")[2].partition("\nFROM ")[0]
    settings = [word for line in stage.splitlines() if line.startswith("ENV ") for word in line.split()]
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in settings


def test_grafana_has_no_admin_and_finds_what_is_provisioned():
    grafana = compose_services()["grafana"]
    assert grafana["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    assert grafana["environment"]["GF_AUTH_ANONYMOUS_ORG_ROLE"] == "Viewer"

    folder = read("grafana/provisioning/dashboards/stoker.yaml")["providers"][0]["options"]["path"]
    mounted = ROOT / {volume["target"]: volume["source"] for volume in grafana["volumes"]}[folder]
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"].removeprefix(f"{folder}/")
    (source,) = read("grafana/provisioning/datasources/prometheus.yaml")["datasources"]
    assert {one["datasource"]["uid"] for one in json.loads((mounted / home).read_text())["panels"]} == {
        source["uid"]
    }
    assert (
        source["jsonData"]["timeInterval"] == read("prometheus/prometheus.yaml")["global"]["scrape_interval"]
    )


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # Grafana 12.3 provisions the classic schema
def test_the_committed_dashboards_are_current():
    generator = runpy.run_path(ROOT / "docker/grafana/generate.py")
    committed = {path: path.read_text() for path in ROOT.glob("docker/grafana/dashboards/*")}
    assert generator["dashboards"]() == committed, "run: python docker/grafana/generate.py"
    assert set(generator["ADVICE"]) == set(CAUSES)


def test_every_alert_has_a_case_in_which_it_fires():
    alerts = {rule["alert"] for rule in read("prometheus/alerts.yaml")["groups"][0]["rules"]}
    cases = [
        case for test in read("prometheus/alerts.test.yaml")["tests"] for case in test["alert_rule_test"]
    ]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == alerts
