"""A hypervisor that runs inhw.service, with Debian's Prometheus scraping it by the shipped config and rules."""

import contextlib
import shlex
import time

from prometheus_client.parser import text_string_to_metric_families

MONITORING = "/opt/inhw/src/monitoring"
CONFIG = "/etc/inhw/config.toml"
DIAGNOSTICS = "curl -sS 127.0.0.1:9947/metrics | grep -v '^#'; journalctl -u inhw -n 40 -o cat"
RECEIVER = "192.0.2.12"
HOST = """
[[bridge]]
name = "br0"

[[bridge]]
name = "br1"

[[nic]]
device = "0000:01:00.0"
vfs = 3
bridge = "br0"

[[nic]]
device = "0000:01:00.1"
vfs = 2
bridge = "br1"
"""
# A scan costs an emulated CPU far more than 5% of this interval.
QUICK = HOST + "[metrics]\ninterval = 4\ncpu_share = 0.5\n"


class Scrape:
    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def values(self, name, **labels):
        return [each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items()]

    def total(self, name, **labels):
        return sum(self.values(name, **labels))

    def counters(self):
        return {(each.name, *each.labels.items()): each.value for each in self.samples if each.name.endswith("_total")}


class Rig:
    """On br0, VFs 0 and 1 send to VF 2, which never answers. br1 carries nothing, and is there to be disturbed."""

    def __init__(self, hv):
        self.hv = hv
        hv.write(CONFIG, QUICK)
        hv.sh(
            f"""
            inhw apply
            systemctl start --no-block inhw
            for vf in 0 1 2; do vf_netns $LAB_PF0 $vf vm$vf 192.0.2.1$vf/24; done
            ip netns exec vm2 nft 'add table ip quiet
                add chain ip quiet input {{ type filter hook input priority 0; policy drop; }}'
            for vm in vm0 vm1; do
                ip -n $vm neighbour add {RECEIVER} lladdr $(ip netns exec vm2 cat /sys/class/net/nic/address) dev nic
            done
            ovs-vsctl set Interface $(rep $LAB_PF0 0) external_ids:vm-id=web
            systemctl start inhw
            """,
            timeout=400,
        )
        self.reps = hv.sh("for vf in 0 1 2; do rep $LAB_PF0 $vf; done").out.split()
        self.spares = hv.sh("for vf in 0 1; do rep $LAB_PF1 $vf; done").out.split()
        self.pin_receiver()
        self.wait_until_healthy()

    def start_prometheus(self):
        self.hv.sh(f"""
            cp {MONITORING}/*.rules.yml /etc/prometheus
            cp {MONITORING}/prometheus.example.yml /etc/prometheus/prometheus.yml
            systemctl start --no-block prometheus
        """)

    def pin_receiver(self):
        self.hv.sh(f"ovs-appctl fdb/add br0 {self.reps[2]} 0 $(ip netns exec vm2 cat /sys/class/net/nic/address)")

    def wait_until_healthy(self):
        self.hv.until("curl -sS --fail-with-body 127.0.0.1:9947/healthz", timeout=120)

    def scrape(self):
        return Scrape(self.hv.sh("curl -fsS 127.0.0.1:9947/metrics").out)

    def query(self, expression):
        reply = self.hv.json(f"curl -sS 127.0.0.1:9090/api/v1/query --data-urlencode query={shlex.quote(expression)}")
        assert reply["status"] == "success", (expression, reply)
        return reply["data"]["result"]

    def wait(self, look, timeout=60):
        """Returns the first true value of `look`."""
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        while not (found := look()):
            assert time.monotonic() < deadline, f"{look}\n{self.hv.sh(DIAGNOSTICS, check=False)}"
            time.sleep(1)
        return found

    def wait_for_scrape(self, condition, timeout=60):
        __tracebackhide__ = True
        return self.wait(lambda: condition(scrape := self.scrape()) and scrape, timeout)

    def wait_for_query(self, expression, timeout=150):
        __tracebackhide__ = True
        self.hv.until("curl -fsS 127.0.0.1:9090/-/ready", timeout=timeout)
        return self.wait(lambda: self.query(expression), timeout)

    def wait_for_scans(self, count):
        wanted = self.scrape().total("inhw_scans_total") + count
        return self.wait_for_scrape(lambda scrape: scrape.total("inhw_scans_total") >= wanted)

    def packets_since(self, before, at_least):
        """By path, once the service has counted `at_least` from the senders."""

        def growth(after):
            return {
                path: sum(
                    after.total("inhw_port_packets_total", port=port, path=path)
                    - before.total("inhw_port_packets_total", port=port, path=path)
                    for port in self.reps[:2]
                )
                for path in ("hardware", "software", "unaccounted")
            }

        return growth(self.wait_for_scrape(lambda after: sum(growth(after).values()) >= at_least))

    def log(self):
        return self.hv.sh("journalctl --sync; journalctl -u inhw -o cat").out.splitlines()

    def logged_since(self, mark, text):
        return [line for line in self.log()[mark:] if text in line]

    def reload(self, config):
        """Returns the line in which the service accepts or refuses the config. None removes the file."""
        mark = len(self.log())
        if config is None:
            self.hv.sh(f"rm {CONFIG}")
        else:
            self.hv.write(CONFIG, config)
        self.hv.sh("systemctl reload inhw")
        return self.wait(lambda: [line for line in self.log()[mark:] if line.startswith("reload")])[0]

    @contextlib.contextmanager
    def running(self, *commands):
        pids = self.hv.sh("".join(f"{command} > /dev/null 2>&1 & echo $!\n" for command in commands)).out.split()
        try:
            yield
        finally:
            self.hv.sh(f"kill {' '.join(pids)}")

    @contextlib.contextmanager
    def changed(self, do, undo):
        self.hv.sh(do)
        try:
            yield
        finally:
            self.hv.sh(undo)
