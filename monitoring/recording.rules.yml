# Rates are summed first and divided last, so every ratio is weighed by packets.
# A ratio has no value while there is no traffic.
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
