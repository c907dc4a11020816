"""Running `inhw doctor` in a guest, and reading its bundles outside."""

import base64
import json
import subprocess
import sys

# Debian 12's kernel lacks NET_TC_SKB_EXT, and with it mlx5's conntrack offload.
KNOWN = {("kernel-without-skb-ext", "kernel"), ("driver-without-conntrack", "0000:01:00.0")}


def doctor(hv, status, arguments=""):
    result = hv.sh(f"inhw doctor --json {arguments}", check=False)
    assert result.rc == status, result.out + result.err
    return json.loads(result.out)


def findings(report):
    return {(finding["id"], finding["subject"]) for finding in report["findings"]}


def fetch(hv, path):
    return base64.b64decode(hv.sh(f"base64 {path}").out)


def explain(bundle):
    """Outside the lab, where there is no OVS and no card."""
    result = subprocess.run(
        [sys.executable, "-m", "agent", "explain", "--json", "-"], input=bundle, capture_output=True, check=False
    )
    assert result.stdout, result.stderr
    return json.loads(result.stdout)
