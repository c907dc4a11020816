rule_files: [../recording.rules.yml, ../alerts.rules.yml]
evaluation_interval: 15s
group_eval_order: [inhw.recording, inhw.alerts]

tests:
  - name: a fallback from 1m to 4m pages with its cause, and clears
    interval: 15s
    input_series:
      - {series: 'inhw_port_info{instance="hv", port="vf0", role="vf"}', values: 1x24}
      - {series: 'inhw_port_packets_total{instance="hv", port="vf0", path="hardware"}', values: 0+15000x24}
      - series: inhw_scan_software_packet_rate{instance="hv", port="vf0", cause="unsupported-action", expected="false"}
        values: 0x3 900x11 0x8
      - series: inhw_scan_software_packet_rate{instance="hv", port="vf1", cause="unsupported-action", expected="false"}
        values: 0x3 100x11 0x8
    alert_rule_test:
      - {eval_time: 1m45s, alertname: InhwSoftwareTrafficHigh}
      - eval_time: 2m
        alertname: InhwSoftwareTrafficHigh
        exp_alerts:
          - exp_labels: {severity: critical, instance: hv, cause: unsupported-action, expected: "false"}
            exp_annotations:
              summary: "hv switches 1k packets a second on the CPU: unsupported-action"
              description: Most enter at port vf0. Run `inhw check` on the host for the flows and the fix.
              runbook: docs/alerts.md#inhwsoftwaretraffichigh
      - eval_time: 2m
        alertname: InhwOffloadRatioDropped
        exp_alerts:
          - exp_labels: {severity: critical, instance: hv}
            exp_annotations:
              summary: hv offloads only 50% of the packets that belong in the NIC
              description: The main cause is unsupported-action. Run `inhw check` on the host.
              runbook: docs/alerts.md#inhwoffloadratiodropped
      - {eval_time: 4m, alertname: InhwSoftwareTrafficHigh}
      - {eval_time: 4m, alertname: InhwOffloadRatioDropped}

  - name: floods, a trickle and a short burst fire nothing
    interval: 15s
    input_series:
      - {series: 'inhw_port_info{instance="hv", port="vf0", role="vf"}', values: 1x16}
      - {series: 'inhw_port_packets_total{instance="hv", port="vf0", path="hardware"}', values: 0x16}
      - {series: 'inhw_port_packets_total{instance="hv", port="vf0", path="software"}', values: 0+750000x16}
      - {series: 'inhw_scan_software_packet_rate{instance="hv", cause="flood", expected="true"}', values: 50000x16}
      - {series: 'inhw_scan_software_packet_rate{instance="hv", cause="trickle", expected="false"}', values: 20x16}
      - {series: 'inhw_scan_software_packet_rate{instance="hv", cause="burst", expected="false"}', values: 0x7 9000x2 0x5}
    alert_rule_test:
      - {eval_time: 2m30s, alertname: InhwSoftwareTrafficHigh}
      - {eval_time: 2m30s, alertname: InhwOffloadRatioDropped}
      - {eval_time: 4m, alertname: InhwSoftwareTrafficHigh}
      - {eval_time: 4m, alertname: InhwOffloadRatioDropped}

  - name: a port whose cause is accepted is not named, and does not lower the ratio
    interval: 15s
    input_series:
      - {series: 'inhw_port_info{instance="hv", port="vf0", role="vf"}', values: 1x8}
      - {series: 'inhw_port_packets_total{instance="hv", port="vf0", path="hardware"}', values: 0+150000x8}
      - {series: 'inhw_scan_software_packet_rate{instance="hv", port="vf0", cause="some", expected="true"}', values: 9000x8}
      - {series: 'inhw_scan_software_packet_rate{instance="hv", port="vf1", cause="some", expected="false"}', values: 200x8}
    alert_rule_test:
      - {eval_time: 2m, alertname: InhwOffloadRatioDropped}
      - eval_time: 2m
        alertname: InhwSoftwareTrafficHigh
        exp_alerts:
          - exp_labels: {severity: critical, instance: hv, cause: some, expected: "false"}
            exp_annotations:
              summary: "hv switches 200 packets a second on the CPU: some"
              description: Most enter at port vf1. Run `inhw check` on the host for the flows and the fix.
              runbook: docs/alerts.md#inhwsoftwaretraffichigh

  - name: a slow path that drops nearly everything is not healthy
    interval: 15s
    input_series:
      - {series: 'inhw_port_info{instance="hv", port="vf0", role="vf"}', values: 1x8}
      - {series: 'inhw_port_packets_total{instance="hv", port="vf0", path="hardware"}', values: 0+15000x8}
      - {series: 'inhw_port_packets_total{instance="hv", port="vf0", path="unaccounted"}', values: 0+45000x8}
    alert_rule_test:
      - eval_time: 2m
        alertname: InhwOffloadRatioDropped
        exp_alerts:
          - exp_labels: {severity: critical, instance: hv}
            exp_annotations:
              summary: hv offloads only 25% of the packets that belong in the NIC
              description: >-
                3k packets a second are unaccounted, as when an overloaded CPU drops them. Run `inhw check` on the host.
              runbook: docs/alerts.md#inhwoffloadratiodropped

  - name: a small fallback on a busy host leaves the ratio alert alone
    interval: 15s
    input_series:
      - {series: 'inhw_port_info{instance="hv", port="vf0", role="vf"}', values: 1x8}
      - {series: 'inhw_port_packets_total{instance="hv", port="vf0", path="hardware"}', values: 0+15000000x8}
      - {series: 'inhw_scan_software_packet_rate{instance="hv", cause="some", expected="false"}', values: 5000x8}
    alert_rule_test:
      - {eval_time: 2m, alertname: InhwOffloadRatioDropped}

  - name: an uplink's hardware packets weigh against its software ones
    interval: 15s
    input_series:
      - {series: 'inhw_port_info{instance="hv", port="vf0", role="representor"}', values: 1x8}
      - {series: 'inhw_port_info{instance="hv", port="p0", role="uplink"}', values: 1x8}
      - {series: 'inhw_port_packets_total{instance="hv", port="vf0", path="hardware"}', values: 0+7500x8}
      - {series: 'inhw_port_packets_total{instance="hv", port="p0", path="hardware"}', values: 0+15000000x8}
      - {series: 'inhw_scan_software_packet_rate{instance="hv", port="p0", cause="some", expected="false"}', values: 150x8}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="InhwOffloadRatioDropped"}', eval_time: 2m}

  - name: decapsulation in software pages although the VM sends in hardware
    interval: 15s
    input_series:
      - {series: 'inhw_port_info{instance="hv", port="vf0", role="representor"}', values: 1x8}
      - {series: 'inhw_port_info{instance="hv", port="p0", role="uplink"}', values: 1x8}
      - {series: 'inhw_port_packets_total{instance="hv", port="vf0", path="hardware"}', values: 0+7500x8}
      - {series: 'inhw_port_packets_total{instance="hv", port="p0", path="hardware"}', values: 0x8}
      - {series: 'inhw_scan_software_packet_rate{instance="hv", port="p0", cause="some", expected="false"}', values: 500x8}
    alert_rule_test:
      - eval_time: 2m
        alertname: InhwOffloadRatioDropped
        exp_alerts:
          - exp_labels: {severity: critical, instance: hv}
            exp_annotations:
              summary: hv offloads only 50% of the packets that belong in the NIC
              description: The main cause is some. Run `inhw check` on the host.
              runbook: docs/alerts.md#inhwoffloadratiodropped
