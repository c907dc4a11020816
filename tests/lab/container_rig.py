"""Runs the image under runc as a kubelet would run the DaemonSet's pod, and Open vSwitch as kolla's containers do."""

import json
import subprocess

import yaml

from tests.lab.labkit.cache import CHECKOUT

POD = "/root/pod"
# As its own user, with no unit and no pid file, and in namespaces where each daemon has the same pid at every start.
CONTAINED_OVS = """#!/bin/bash -e
[ ! -e /run/contained-ovs ] || { pkill -KILL --parent $(paste -sd, /run/contained-ovs); sleep 1; }
contain() {
    setsid unshare --pid --mount-proc --fork "$@" --user ovs:ovs -vconsole:off --log-file="/srv/ovs/$1.log" \\
        &> /dev/null < /dev/null &
    echo $! >> /run/contained-ovs
}
: > /run/contained-ovs
contain ovsdb-server /srv/ovs/conf.db --remote=punix:/run/openvswitch/db.sock
ovs-vsctl --retry --timeout=60 --no-wait init
contain ovs-vswitchd unix:/run/openvswitch/db.sock
"""
MOVE_OVS = """
systemctl stop openvswitch-switch
systemctl mask --runtime openvswitch-switch ovs-vswitchd ovsdb-server
useradd --system --user-group ovs
install -d -o ovs -g ovs -m 750 /srv/ovs /run/openvswitch
install -o ovs -g ovs /var/lib/openvswitch/conf.db /srv/ovs
chmod +x /usr/local/sbin/contained-ovs
/usr/local/sbin/contained-ovs
ovs-vsctl --timeout=60 set Open_vSwitch . external_ids:moved=true
"""


def contain_ovs(host):
    host.write("/usr/local/sbin/contained-ovs", CONTAINED_OVS)
    host.sh(MOVE_OVS, timeout=300)


def unpack_image(directory):
    """Builds the image, and gives the runtime bundle that umoci makes of it."""
    build = [CHECKOUT / "packaging/build-image", "--output", directory]
    archive = subprocess.run(build, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    (layout := directory / "oci").mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", layout], check=True)
    (manifest,) = json.loads((layout / "index.json").read_text())["manifests"]
    tag = manifest["annotations"]["org.opencontainers.image.ref.name"]
    subprocess.run(["umoci", "unpack", "--image", f"{layout}:{tag}", directory / "bundle"], check=True)
    return directory / "bundle"


def start_pod(host, bundle):
    documents = yaml.safe_load_all((CHECKOUT / "packaging/kubernetes/inhw.yaml").read_text())
    objects = {each["kind"]: each for each in documents}
    pod = objects["DaemonSet"]["spec"]["template"]["spec"]
    packed = subprocess.run(["tar", "-c", "-C", bundle, "rootfs"], check=True, capture_output=True).stdout
    host.sh(f"mkdir {POD}; tar -x -C {POD}", stdin=packed, timeout=600)
    sources = {each["name"]: each.get("hostPath", {}).get("path", f"{POD}/{each['name']}") for each in pod["volumes"]}
    host.sh(f"mkdir -p {' '.join(sources.values())}")
    for name, text in objects["ConfigMap"]["data"].items():
        host.write(f"{sources['config']}/{name}", text)
    host.write(f"{POD}/config.json", json.dumps(_runtime_spec(bundle, pod, sources)))
    host.sh(f"runc run --detach --bundle {POD} inhw &> {POD}/log < /dev/null || {{ cat {POD}/log; exit 1; }}")


def _runtime_spec(bundle, pod, sources):
    spec, (container,) = json.loads((bundle / "config.json").read_text()), pod["containers"]
    security, process = container["securityContext"], spec["process"]
    assert security["capabilities"]["drop"] == ["ALL"] and pod["hostNetwork"] and "hostPID" not in pod
    granted = [f"CAP_{name}" for name in security["capabilities"]["add"]]
    process["capabilities"] = dict.fromkeys(("bounding", "effective", "permitted"), granted)
    process["args"][1:] = container["args"]
    process.update(terminal=False, noNewPrivileges=not security["allowPrivilegeEscalation"])
    spec["root"]["readonly"] = security["readOnlyRootFilesystem"]
    spec["linux"]["namespaces"] = [{"type": kind} for kind in ("pid", "ipc", "mount")]
    spec.pop("hostname", None)
    for mount in container["volumeMounts"]:
        options = ["rbind", "ro" if mount.get("readOnly") else "rw"]
        source = sources[mount["name"]]
        spec["mounts"].append({"destination": mount["mountPath"], "type": "bind", "source": source, "options": options})
    return spec
