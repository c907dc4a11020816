"""What version 1 stored about VMs. Never change the samples: a later format must still open them."""

from libvirt_hooks import editing
from libvirt_hooks.domain import Teaming, parse
from store import leases
from store.leases import Cooldown, Guest, Lease, Ledger, NicReport, Phase, Tally

UUID, MAC, VF = "0f0e0d0c-0000-4000-8000-000000000001", "52:54:00:00:00:0a", "0000:03:00.6"
LEDGER = f"""{{
  "version": 1, "boot_id": "boot", "drained": true, "last_leased": "{VF}",
  "leases": [{{"vf": "{VF}", "domain": "{UUID}", "name": "web", "mac": "{MAC}", "phase": "unplugging", "since": 7.5}}],
  "guests": {{"{UUID}": {{
    "name": "web", "run": 3, "negotiated": ["ua-standby"], "hold": "token", "migrating_since": 6.0,
    "rests": {{"{MAC}": {{"reason": "plug-failed", "detail": "no slot", "until": 60.0}}}},
    "nics": {{"{MAC}": {{"steering": "both", "plugged": true, "reason": "drained", "detail": "asked"}}}}
  }}}},
  "migrations": {{"completed": {{"count": 2, "seconds": 31.5}}}}
}}"""
DOMAIN = f"""<domain type="kvm"><name>web</name><uuid>{UUID}</uuid>
<metadata><inhw:pairs xmlns:inhw="urn:inhw:pairs" version="1" teaming="transient">
<inhw:nic mac="{MAC}" standby="added"/></inhw:pairs></metadata>
<devices><controller type="pci" index="0" model="pcie-root"/>
<interface type="bridge"><mac address="{MAC}"/><source bridge="br0"/><virtualport type="openvswitch"/>
<model type="virtio"/><teaming type="persistent"/><alias name="ua-inhw-standby-52540000000a"/></interface>
<hostdev mode="subsystem" type="pci" managed="yes"><alias name="ua-inhw-vf-52540000000a"/>
<source><address domain="0x0000" bus="0x03" slot="0x00" function="0x6"/></source>
<teaming type="transient" persistent="ua-inhw-standby-52540000000a"/></hostdev></devices></domain>"""


def test_a_version_1_ledger_opens_whole(monkeypatch, tmp_path):
    monkeypatch.setattr(leases, "PATH", tmp_path / "leases.json")
    leases.PATH.write_text(LEDGER)
    rests, nics = {MAC: Cooldown("plug-failed", "no slot", 60)}, {MAC: NicReport("both", True, "drained", "asked")}
    assert leases.as_written() == Ledger(
        boot_id="boot",
        drained=True,
        leases=(Lease(VF, UUID, "web", MAC, Phase.UNPLUGGING, 7.5),),
        last_leased=VF,
        guests={UUID: Guest("web", 3, ("ua-standby",), rests, nics, "token", 6)},
        migrations={"completed": Tally(2, 31.5)},
    )


def test_a_version_1_domain_is_understood_and_can_be_disabled():
    definition = parse(DOMAIN)
    assert (list(definition.enabled), definition.teaming, definition.vfs) == ([MAC], Teaming.TRANSIENT, {MAC: VF})
    assert not definition.refusal(MAC)
    plain = editing.disable(DOMAIN)
    assert "inhw" not in plain and "teaming" not in plain
