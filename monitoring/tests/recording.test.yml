rule_files: [../recording.rules.yml]
evaluation_interval: 15s

tests:
  - name: ratios are weighed by packets, and leave uplinks out
    interval: 15s
    input_series:
      - {series: 'inhw_port_info{job="inhw", instance="big", port="vf0", role="vf", vm="web"}', values: 1x8}
      - {series: 'inhw_port_info{job="inhw", instance="big", port="p0", role="uplink"}', values: 1x8}
      - {series: 'inhw_port_info{job="inhw", instance="small", port="tap0", role="tap"}', values: 1x8}
      - {series: 'inhw_port_packets_total{job="inhw", instance="big", port="vf0", path="hardware"}', values: 0+10500x8}
      - {series: 'inhw_port_packets_total{job="inhw", instance="big", port="p0", path="software"}', values: 0+90000x8}
      - {series: 'inhw_port_packets_total{job="inhw", instance="small", port="tap0", path="hardware"}', values: 0x8}
      - {series: 'inhw_port_packets_total{job="inhw", instance="small", port="tap0", path="software"}', values: 0+1500x8}
    promql_expr_test:
      - expr: job:inhw_offload:ratio_rate1m
        eval_time: 2m
        exp_samples:
          - {labels: 'job:inhw_offload:ratio_rate1m{job="inhw"}', value: 0.875}
      - expr: instance:inhw_offload:ratio_rate1m
        eval_time: 2m
        exp_samples:
          - {labels: 'instance:inhw_offload:ratio_rate1m{job="inhw", instance="big"}', value: 1}
          - {labels: 'instance:inhw_offload:ratio_rate1m{job="inhw", instance="small"}', value: 0}
      - expr: sum by (vm) (port:inhw_offload:ratio_rate1m{port="vf0"})
        eval_time: 2m
        exp_samples:
          - {labels: '{vm="web"}', value: 1}

  - name: unaccounted packets lower the ratio, and an idle host has none
    interval: 15s
    input_series:
      - {series: 'inhw_port_info{job="inhw", instance="lossy", port="vf0", role="vf"}', values: 1x8}
      - {series: 'inhw_port_info{job="inhw", instance="idle", port="vf0", role="vf"}', values: 1x8}
      - {series: 'inhw_port_packets_total{job="inhw", instance="lossy", port="vf0", path="hardware"}', values: 0+150x8}
      - {series: 'inhw_port_packets_total{job="inhw", instance="lossy", port="vf0", path="unaccounted"}', values: 0+450x8}
      - {series: 'inhw_port_packets_total{job="inhw", instance="idle", port="vf0", path="hardware"}', values: 7x8}
    promql_expr_test:
      - expr: instance:inhw_offload:ratio_rate1m
        eval_time: 2m
        exp_samples:
          - {labels: 'instance:inhw_offload:ratio_rate1m{job="inhw", instance="lossy"}', value: 0.25}

  - name: a port that passes to another VM is counted once
    interval: 15s
    input_series:
      - {series: 'inhw_port_info{job="inhw", instance="hv", port="vf0", role="vf", vm="old"}', values: 1x4}
      - {series: 'inhw_port_info{job="inhw", instance="hv", port="vf0", role="vf", vm="new"}', values: _x5 1x3}
      - {series: 'inhw_port_packets_total{job="inhw", instance="hv", port="vf0", path="hardware"}', values: 0+150x8}
    promql_expr_test:
      - expr: sum(job_path:inhw_port_packets:rate1m)
        eval_time: 2m
        exp_samples:
          - {labels: '{}', value: 10}

  - name: a host and a VM count both directions, and not the host's own traffic
    interval: 15s
    input_series:
      - {series: 'inhw_port_info{job="inhw", instance="hv", port="vf0", role="representor", vm="web"}', values: 1x8}
      - {series: 'inhw_port_info{job="inhw", instance="hv", port="p0", role="uplink"}', values: 1x8}
      - {series: 'inhw_port_info{job="inhw", instance="hv", port="br0", role="internal"}', values: 1x8}
      - {series: 'inhw_port_packets_total{job="inhw", instance="hv", port="vf0", path="hardware"}', values: 0+1500x8}
      - {series: 'inhw_port_packets_total{job="inhw", instance="hv", port="p0", path="software"}', values: 0+9000x8}
      - {series: 'inhw_port_packets_total{job="inhw", instance="hv", port="br0", path="software"}', values: 0+9000x8}
      - {series: 'inhw_uplink_vm_packets_total{job="inhw", instance="hv", port="p0", path="software"}', values: 0+1500x8}
      - {series: 'inhw_port_out_packets_total{job="inhw", instance="hv", port="vf0", path="software"}', values: 0+1500x8}
    promql_expr_test:
      - expr: instance:inhw_offload:ratio_rate1m or vm:inhw_offload:ratio_rate1m
        eval_time: 2m
        exp_samples:
          - {labels: 'instance:inhw_offload:ratio_rate1m{job="inhw", instance="hv"}', value: 0.5}
          - {labels: 'vm:inhw_offload:ratio_rate1m{job="inhw", instance="hv", vm="web"}', value: 0.5}
      - expr: sum by (direction, path) (vm_path:inhw_port_packets:rate1m)
        eval_time: 2m
        exp_samples:
          - {labels: '{direction="sent", path="hardware"}', value: 100}
          - {labels: '{direction="received", path="software"}', value: 100}
