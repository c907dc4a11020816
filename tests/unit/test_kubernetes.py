"""The manifests in packaging/kubernetes."""

from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from store.config.reader import parse

CHECKOUT = Path(__file__).parents[2]
DIRECTORY = CHECKOUT / "packaging/kubernetes"
FILES = yaml.safe_load((DIRECTORY / "kustomization.yaml").read_text())["resources"]
OBJECTS = {each["kind"]: each for name in FILES for each in yaml.safe_load_all((DIRECTORY / name).read_text())}
TEMPLATE = OBJECTS["DaemonSet"]["spec"]["template"]


@pytest.mark.parametrize("kind", ["Namespace", "ConfigMap", "DaemonSet"])
def test_it_fits_the_schema_of_kubernetes(kind):
    kubernetes_validate.validate(OBJECTS[kind], "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(OBJECTS[kind] | {"spek": {}}, "1.33", strict=True)


def test_the_rules_are_those_of_monitoring():
    files = (CHECKOUT / f"monitoring/{name}.rules.yml" for name in ("recording", "alerts"))
    groups = [group for file in files for group in yaml.safe_load(file.read_text())["groups"]]
    assert OBJECTS["PrometheusRule"]["spec"]["groups"] == groups, "Run packaging/kubernetes/write-rules."


def test_the_pod_only_observes_and_is_scraped_where_it_listens():
    config = parse(OBJECTS["ConfigMap"]["data"]["config.toml"])
    monitor, (container,) = OBJECTS["PodMonitor"]["spec"], TEMPLATE["spec"]["containers"]
    assert (config.metrics.repair, config.nics) == (False, ())
    assert container["ports"] == [
        {"name": monitor["podMetricsEndpoints"][0]["port"], "containerPort": config.metrics.port}
    ]
    assert monitor["selector"]["matchLabels"] == TEMPLATE["metadata"]["labels"]
    assert TEMPLATE["metadata"]["labels"][monitor["jobLabel"]] == "inhw"


def test_nothing_of_the_host_is_mounted_for_writing():
    of_the_host = {volume["name"] for volume in TEMPLATE["spec"]["volumes"] if "hostPath" in volume}
    read_only = {mount["name"] for mount in TEMPLATE["spec"]["containers"][0]["volumeMounts"] if mount.get("readOnly")}
    assert of_the_host and of_the_host <= read_only
