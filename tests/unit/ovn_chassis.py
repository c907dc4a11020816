"""A chassis in memory. Its rules and rows have the forms that OVN 25.03 and OVS 3.5 give them."""

from dataclasses import replace

from offload_checks.analysis.assessment import assess
from offload_checks.model.flows import Flow
from offload_checks.model.host import HostState
from offload_checks.model.sample import Counters, PortCounters, Sample
from offload_checks.origins.tracer import Tracer
from ovs_flows import appctl, openflow
from ovs_flows.chassis import Access
from ovs_flows.errors import OvsError
from ovs_flows.model import Bridge, Interface, Port, Switch
from switchdev.model import Eswitch, Inventory, Nic, Vf
from tests.unit.ovsdb_server import Server, ids, uuid

NET, ROUTER = 0x51, 0x52  # the start of their UUIDs, in both databases
IP = "eth_type(0x0800),ipv4(proto=17,frag=no)"
CONTROLLER = "userspace(pid=1,controller(reason=1,recirc_id=5,rule_cookie={:#x},controller_id=0))"
PASS = "table=31, priority=0,metadata=0x1 actions=resubmit(,32)"
VFS = tuple(Vf(index, f"0000:03:00.{index + 2}", representor=f"pf0vf{index}") for index in range(2))
INVENTORY = Inventory((Nic("0000:03:00.0", uplink="p0", vfs=VFS, eswitch=Eswitch("switchdev"), tc_offload="on"),))


def flow(number, match=IP, actions="pf0vf1", rate=90, chain=0):
    """In the OVS datapath, with this many packets in the one second between the samples."""
    ufid = f"{number:08x}-0000-4000-8000-00000000000f"
    return Flow(ufid, "pf0vf0", "software", "ovs", rate, None, rate * 100, chain, match, actions)


def _port(name, **external_ids):
    return Port(name, (Interface(name, external_ids=external_ids),))


class Chassis:
    def __init__(self, monkeypatch, directory):
        self.rules = {"br-int": []}
        self.groups, self.traces, self.dumps = [], {}, []
        self.has_detrace = True
        datapaths = [
            {
                "_uuid": uuid(NET),
                "tunnel_key": 1,
                "external_ids": ids(name="net1", name2="web", **{"logical-switch": uuid(NET)[1]}),
            },
            {
                "_uuid": uuid(ROUTER),
                "tunnel_key": 4,
                "external_ids": ids(name="r1", **{"logical-router": uuid(ROUTER)[1]}),
            },
        ]
        options = ids(northd_internal_version="25.03.0-20.41.0-77.6")
        south = {"SB_Global": [{"options": options}], "Datapath_Binding": datapaths, "Logical_Flow": []}
        north = {
            "Logical_Switch": [
                {"_uuid": uuid(NET), "name": "net1", "external_ids": ids(**{"neutron:network_name": "web"})}
            ],
            "Logical_Router": [{"_uuid": uuid(ROUTER), "name": "r1"}],
        }
        self.south = Server("OVN_Southbound", south, directory / "ovnsb_db.sock")
        self.north = Server("OVN_Northbound", north, directory / "ovnnb_db.sock")
        ports = _port("pf0vf0", **{"iface-id": "port-a"}), _port("pf0vf1", **{"iface-id": "port-b"})
        bridge = Bridge("br-int", ports, external_ids={"ct-zone-port-b": "3", "ct-zone-r1_snat": "4"})
        self.switch = Switch("3.5.3", {"hw-offload": "true"}, {"ovn-remote": self.south.remote}, (bridge,))
        monkeypatch.setattr(openflow, "stream", self._dump)
        monkeypatch.setattr(appctl, "call", self._detrace)

    def close(self):
        self.south.close()
        self.north.close()

    def without_ovn(self):
        self.switch = replace(self.switch, external_ids={})

    def _dump(self, command, bridge, match="", timeout=0):
        self.dumps.append((command, bridge, match))
        wanted = [term.removesuffix("/-1").removeprefix("ct_state=") for term in match.split(",") if "=" in term]
        lines = self.groups if command == "dump-groups" else self.rules[bridge]
        return (f" {line}\n" for line in lines if all(term in line or term == "cookie=0x0" for term in wanted))

    def _detrace(self, command, ufid, timeout):
        if not self.has_detrace:
            raise OvsError('"ofproto/detrace" is not a valid command')
        rules = self.traces.get(ufid.removeprefix("ufid:"), ["Cache was not found for system@ovs-system"])
        return "\n".join(rule.replace("table=", "table_id=", 1).replace(" actions=", ",actions=") for rule in rules)

    def rule(self, cookie, text, stage=None, match="1", actions="next;", hint=None):
        """Install a rule, with its logical flow if it has a stage."""
        line = f"cookie={cookie:#x}, {text}".replace(", priority", ", n_packets=9, priority")
        self.rules["br-int"].append(line)
        if stage:
            names = {"stage-name": stage} | ({"stage-hint": f"{hint:08x}"} if hint else {})
            priority = int(text.partition("priority=")[2].replace(" ", ",").partition(",")[0])
            row = {"priority": priority, "match": match, "actions": actions, "external_ids": ids(**names)}
            self.south.tables["Logical_Flow"].append({"_uuid": uuid(cookie), **row})
        return line

    def row(self, table, prefix, owner=None, south=False, **columns):
        row = {"_uuid": uuid(prefix), "external_ids": ids(**owner or {}), **columns}
        (self.south if south else self.north).tables.setdefault(table, []).append(row)

    def hit(self, flow, *rules):
        self.traces[flow.ufid] = rules
        return flow

    def samples(self, *flows, software=90, hardware=10):
        host = HostState(INVENTORY, self.switch)
        total = software + hardware
        idle = {"pf0vf0": PortCounters("representor", 1, 0, 0, 0, 0, 0, 0)}
        busy = {"pf0vf0": PortCounters("representor", 1, total, total * 100, 0, software, software * 100, 0)}
        return Sample(host, [], Counters(1, idle), clock=1), Sample(host, list(flows), Counters(2, busy), clock=2)

    def check(self, *flows, **access):
        return Tracer(Access(**access)).blamed(assess(*self.samples(*flows)))

    def survey(self, **access):
        return Tracer(Access(**access)).surveyed(self.samples()[1])

    def gateway_mtu(self, port="lrpx", key=3, cookie=0xA1):
        """The rule that answers a large reply. Its hint is the port where the packet came in."""
        self.row("Logical_Router_Port", 0x70 + key, name=port)
        return self.rule(
            cookie,
            f"table=31, priority=160,ct_state=+rpl+trk+dnat,ip,reg9=0x2/0x3,reg14=0x1,reg15={key:#x},metadata=0x4 "
            "actions=controller(userdata=00.00.00.0e.00.00.00.00)",
            "lr_in_larger_pkts",
            f'inport == "lrp1" && outport == "{port}" && ip4 && reg9[1] && reg9[0] == 0 && ct.trk && ct.rpl && ct.dnat',
            hint=0x71,
        )

    def logged_acl(self, cookie=0xD97A83D, acl=0xAC1, name="dns53", verdict=0, owner=None):
        self.row("ACL", acl, owner, name=name, direction="to-lport", priority=1002, match="udp.dst == 53", label=0)
        userdata = f"00.00.00.07.00.00.00.00.{verdict:02x}.06.{name.encode().hex('.')}".rstrip(".")
        return self.rule(
            cookie,
            "table=51, priority=2002,udp,reg0=0x100/0x100,reg15=0x1,metadata=0x1,tp_dst=53 "
            f"actions=controller(userdata={userdata},meter_id=1),resubmit(,52)",
            "ls_out_acl_eval",
            "reg0[8] == 1 && (udp.dst == 53)",
            hint=acl,
        )
