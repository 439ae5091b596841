"""The chart's objects, and its dashboard's queries."""

import json
import subprocess

import yaml

from e2e.cluster.availability import fail_or_skip_if_unavailable
from e2e.cluster.debian import promtool
from e2e.cluster.host import REPOSITORY
from e2e.cluster.tools import tool

CHART = REPOSITORY / "charts/modelfleet"


def rendered(*values):
    """By `Kind/name`. Raises CalledProcessError."""
    with fail_or_skip_if_unavailable():
        command = [tool("helm"), "template", "modelfleet", CHART, "--namespace=modelfleet-system"]
    command += ["--show-only=templates/monitoring.yaml", *(f"--set={value}" for value in values)]
    objects = yaml.safe_load_all(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return {f"{one['kind']}/{one['metadata']['name']}": one for one in objects if one}


def pass_promtool(*arguments):
    with fail_or_skip_if_unavailable():
        command = [promtool(), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def dashboard_queries(interval, namespace=".+", service=".+"):
    """By `panel title/refId`, with Grafana's variables filled in."""
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    return {
        f"{panel['title']}/{target['refId']}": target["expr"]
        .replace("$__rate_interval", interval)
        .replace("$namespace", namespace)
        .replace("$service", service)
        for panel in panels
        for target in panel.get("targets", [])
    }
