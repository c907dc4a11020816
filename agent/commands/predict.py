"""`inhw predict`: where traffic would run, and what a change of rules would do to today's."""

from __future__ import annotations

import re
from pathlib import Path

import click

from agent.console.exits import Exit, Failure, require_root
from agent.console.terminal import show_either
from agent.options.policy import chosen_policy
from agent.options.shared import config_option, json_option, number_option, usable_config

_PROTOCOLS = click.Choice([f"OpenFlow1{minor}" for minor in range(6)], case_sensitive=False)
_DUMP_HEADING = re.compile(r"(?:NXST|OFPST)_FLOW reply.*")
_LOGGED = re.compile(r"\S+\|[0-9]+\|\w+\|[A-Z]+\||[0-9a-f]{8}  ")


def _read_rules(path: str) -> str:
    from offload_checks.dumps import limits, text

    name = "standard input" if path == "-" else path
    try:
        with click.open_file(path, "rb") as file:
            lines = [
                "" if _DUMP_HEADING.fullmatch(line) else line for line in text.lines(file.read(limits.MAX_BYTES + 1))
            ]
    except OSError as error:
        raise Failure(Exit.USAGE, f"{name}: {error.strerror}. Give a file of rules for ovs-ofctl add-flows.") from error
    except limits.BadDump as error:
        raise Failure(Exit.USAGE, f"{name}: {error}") from error
    if not any(line.partition("#")[0] for line in lines):
        raise Failure(Exit.USAGE, f"{name} holds no rule.")
    return "".join(f"{line}\n" for line in lines)


def _refusal(path: str, said: str) -> str:
    """What ovs-ofctl said, without its hex dumps. It read the rules from its standard input."""
    name = "standard input" if path == "-" else path
    lines = [_LOGGED.sub("", line) for line in said.splitlines() if not re.match(r"[0-9a-f]{8}  ", line)]
    text = "\n".join(line.removeprefix("ovs-ofctl: ")[:400] for line in lines[:6])
    numbered, found = re.subn(r"(?m)^-:([0-9]+): ", lambda at: f"{name}, line {at[1]}: ", text)
    return numbered if found else f"{name}: Open vSwitch refuses these rules:\n{text}"


@click.command("predict")
@click.argument("bridge")
@click.option(
    "--packet", "packets", multiple=True, metavar="FLOW", help="A packet, as ofproto/trace takes it. May be repeated."
)
@click.option(
    "--ct-next",
    "states",
    multiple=True,
    metavar="FLAGS",
    help="Conntrack's answer to a packet's next lookup, such as trk,est,rpl. May be repeated.",
)
@click.option("--rules", "rules_path", metavar="FILE", help="Proposed rules, as ovs-ofctl add-flows takes them.")
@click.option("-O", "--protocols", "protocol", type=_PROTOCOLS, metavar="VERSION", help="As for ovs-ofctl: OpenFlow15.")
@number_option("--flows", click.IntRange(1, 10**7), 5000, "Trace this many of today's flows, the busiest.", "COUNT")
@config_option
@json_option
def command(
    bridge: str,
    packets: tuple[str, ...],
    states: tuple[str, ...],
    rules_path: str | None,
    protocol: str | None,
    flows: int,
    config_path: Path | None,
    as_json: bool,
) -> Exit:
    """Say where traffic would run, or what new OpenFlow rules would do to offload.

    Changes nothing: a private Open vSwitch does the translation. With both --rules and --packet, the packet meets
    the new rules. Exits with 1 if something would fall back to the CPU.
    """
    from agent.reports.predict import prediction_json, prediction_lines
    from offload_checks.predict.packets import BadPacket, read_state
    from offload_checks.predict.prediction import BadBridge, Question, predict
    from ovs_flows.sandbox import Refused

    if not packets and rules_path is None:
        raise click.UsageError("Give --packet FLOW, --rules FILE or both.")
    if states and not packets:
        raise click.UsageError("--ct-next is about a packet. Give --packet too.")
    policy = chosen_policy(usable_config(config_path), None)
    try:
        rules = None if rules_path is None else _read_rules(rules_path)
        question = Question(bridge, packets, list(map(read_state, states)), rules, protocol, flows)
        require_root("predict")
        prediction = predict(question, policy)
    except (BadBridge, BadPacket) as error:
        raise Failure(Exit.USAGE, str(error)) from error
    except Refused as error:
        raise Failure(Exit.USAGE, _refusal(rules_path or "-", str(error))) from error
    show_either(as_json, prediction_json(prediction), prediction_lines(prediction))
    return Exit.FINDING if prediction.status == "finding" else Exit.FINE
