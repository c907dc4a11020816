# packaging/kubernetes/write-rules makes this from monitoring/. Edit the rules there.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: inhw
  namespace: inhw
spec:
  groups:
    - name: inhw.recording
      interval: 15s
      rules:
        # Uplinks and internal ports are in here, with their roles.
        - record: port_path:inhw_port_packets:rate1m
          expr: |
            rate(inhw_port_packets_total[1m])
            * on (job, instance, port) group_left (role, vm)
            topk by (job, instance, port) (1, inhw_port_info)

        - record: port_path:inhw_port_out_packets:rate1m
          expr: |
            rate(inhw_port_out_packets_total[1m])
            * on (job, instance, port) group_left (role, vm)
            topk by (job, instance, port) (1, inhw_port_info)

        # What the VMs sent, and what came for them through an uplink. The rest of an
        # uplink's packets, and an internal port's, are the host's own traffic.
        - record: instance_path:inhw_port_packets:rate1m
          expr: |
            sum without (port, role, vm) (
              port_path:inhw_port_packets:rate1m{role!~"uplink|internal"}
              or rate(inhw_uplink_vm_packets_total[1m])
            )

        - record: vm_path:inhw_port_packets:rate1m
          expr: |
            sum without (port, role) (
              label_replace(port_path:inhw_port_packets:rate1m{vm!=""}, "direction", "sent", "", "")
              or label_replace(port_path:inhw_port_out_packets:rate1m{vm!=""}, "direction", "received", "", "")
            )

        - record: job_path:inhw_port_packets:rate1m
          expr: sum by (job, path) (instance_path:inhw_port_packets:rate1m)

        - record: port:inhw_offload:ratio_rate1m
          expr: |
            sum without (path) (port_path:inhw_port_packets:rate1m{path="hardware"})
            / (sum without (path) (port_path:inhw_port_packets:rate1m) > 0)

        - record: vm:inhw_offload:ratio_rate1m
          expr: |
            sum without (path, direction) (vm_path:inhw_port_packets:rate1m{path="hardware"})
            / (sum without (path, direction) (vm_path:inhw_port_packets:rate1m) > 0)

        - record: instance:inhw_offload:ratio_rate1m
          expr: |
            sum without (path) (instance_path:inhw_port_packets:rate1m{path="hardware"})
            / (sum without (path) (instance_path:inhw_port_packets:rate1m) > 0)

        - record: job:inhw_offload:ratio_rate1m
          expr: |
            sum without (path) (job_path:inhw_port_packets:rate1m{path="hardware"})
            / (sum without (path) (job_path:inhw_port_packets:rate1m) > 0)

        # Hosts are grouped by all four versions, so that a canary has a series of its own.
        - record: version_path:inhw_port_packets:rate1m
          expr: |
            sum by (job, kernel, driver, firmware, ovs, path) (
              instance_path:inhw_port_packets:rate1m
              * on (job, instance) group_left (kernel, driver, firmware, ovs)
              topk by (job, instance) (1, inhw_host_info)
            )

        - record: version:inhw_offload:ratio_rate1m
          expr: |
            sum without (path) (version_path:inhw_port_packets:rate1m{path="hardware"})
            / (sum without (path) (version_path:inhw_port_packets:rate1m) > 0)

        # Not rate(inhw_software_packets_total[1m]): that counter moves once a scan,
        # and a busy host may scan less than once a minute.
        - record: instance_cause:inhw_software_packets:rate
          expr: sum without (port) (inhw_scan_software_packet_rate)

        # What belongs in the NIC and was not seen there: switched by the CPU for an
        # unexpected cause, or lost on the way to it.
        - record: instance:inhw_missed_packets:rate
          expr: |
            sum without (cause, expected, path) (
              instance_cause:inhw_software_packets:rate{expected="false"}
              or instance_path:inhw_port_packets:rate1m{path="unaccounted"}
            )
    - name: inhw.alerts
      interval: 15s
      rules:
        - alert: InhwSoftwareTrafficHigh
          expr: instance_cause:inhw_software_packets:rate{expected="false"} > 100
          for: 1m
          labels:
            severity: critical
          annotations:
            summary: >-
              {{ $labels.instance }} switches {{ $value | humanize }} packets a second on the CPU: {{ $labels.cause }}
            description: >-
              {{ range printf "topk(1, inhw_scan_software_packet_rate{instance=%q, cause=%q, expected='false'})"
              $labels.instance $labels.cause | query }}Most enter at port {{ .Labels.port }}. {{ end -}}
              Run `inhw check` on the host for the flows and the fix.
            runbook: docs/alerts.md#inhwsoftwaretraffichigh

        # The missed packets are those of every port, so the hardware ones are too.
        - alert: InhwOffloadRatioDropped
          expr: |
            1 - (instance:inhw_missed_packets:rate > 100) / (
              instance:inhw_missed_packets:rate
              + sum without (port, role, vm, path) (port_path:inhw_port_packets:rate1m{path="hardware"})
            ) < 0.9
          for: 1m
          labels:
            severity: critical
          annotations:
            summary: >-
              {{ $labels.instance }} offloads only {{ $value | humanizePercentage }} of the packets that belong in the NIC
            description: >-
              {{ range printf "topk(1, instance_cause:inhw_software_packets:rate{instance=%q, expected='false'} > 0)"
              $labels.instance | query }}The main cause is {{ .Labels.cause }}. {{ end -}}
              {{ range printf "instance_path:inhw_port_packets:rate1m{instance=%q, path='unaccounted'} > 10"
              $labels.instance | query }}{{ .Value | humanize }} packets a second are unaccounted, as when an overloaded
              CPU drops them. {{ end -}}
              Run `inhw check` on the host.
            runbook: docs/alerts.md#inhwoffloadratiodropped

        # A PF should be in switchdev mode if the config says so or, where no config names a PF, if it was today.
        # The mode's series also goes when the card does, but says nothing while the agent can't look.
        - alert: InhwSwitchdevLost
          expr: |
            (
              inhw_eswitch_configured
              or max without (mode) (max_over_time(inhw_eswitch_mode{mode="switchdev"}[1d]) == 1)
              unless on (job, instance) inhw_eswitch_configured
            )
            unless on (job, instance, pf) inhw_eswitch_mode{mode="switchdev"} == 1
            and on (job, instance) inhw_source_success{source="inventory"} == 1
          for: 1m
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.pf }} on {{ $labels.instance }} is not in switchdev mode"
            description: Its VFs bypass Open vSwitch, or have no network. Run `inhw plan` on the host.
            runbook: docs/alerts.md#inhwswitchdevlost

        - alert: InhwOrphanedFilters
          expr: inhw_orphaned_filters > 0
          for: 1m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.instance }} has {{ $value }} tc filters that Open vSwitch no longer manages"
            description: They go on forwarding by old rules. Run `inhw doctor` on the host for the devices and the fix.
            runbook: docs/alerts.md#inhworphanedfilters

        - alert: InhwAgentBlind
          expr: |
            inhw_source_stale == 1
            or label_replace(up{job="inhw"} == 0, "source", "agent", "", "")
          for: 1m
          labels:
            severity: critical
          annotations:
            summary: "No fresh data from source {{ $labels.source }} on {{ $labels.instance }}"
            description: A fallback there could go unseen. Run `journalctl -u inhw` on the host for the reason.
            runbook: docs/alerts.md#inhwagentblind

        - alert: InhwDriftNotRepaired
          expr: count without (target) (inhw_drift_info)
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.instance }} differs from its config: {{ $labels.kind }} ({{ $labels.state }})"
            description: Run `inhw plan` on the host for the steps, and `inhw apply` when their interruption is acceptable.
            runbook: docs/alerts.md#inhwdriftnotrepaired
