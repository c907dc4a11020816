rule_files: [../recording.rules.yml]
evaluation_interval: 15s
tests:
  - name: a canary has a ratio of its own, and the other hosts' is weighed by packets
    interval: 15s
    input_series:
      - series: inhw_host_info{job="inhw", instance="busy", kernel="6.12", driver="mlx5_core 6.12", firmware="16.35", ovs="3.5.3"}
        values: 1x12
      - series: inhw_port_info{job="inhw", instance="busy", port="vf0", role="representor"}
        values: 1x12
      - series: inhw_port_packets_total{job="inhw", instance="busy", port="vf0", path="hardware"}
        values: 0+10500x12
      - series: inhw_port_packets_total{job="inhw", instance="busy", port="vf0", path="software"}
        values: 0+0x12
      - series: inhw_host_info{job="inhw", instance="quiet", kernel="6.12", driver="mlx5_core 6.12", firmware="16.35", ovs="3.5.3"}
        values: 1x12
      - series: inhw_port_info{job="inhw", instance="quiet", port="vf0", role="representor"}
        values: 1x12
      - series: inhw_port_packets_total{job="inhw", instance="quiet", port="vf0", path="hardware"}
        values: 0+0x12
      - series: inhw_port_packets_total{job="inhw", instance="quiet", port="vf0", path="software"}
        values: 0+1500x12
      - series: inhw_host_info{job="inhw", instance="canary", kernel="6.12", driver="mlx5_core 6.12", firmware="16.35", ovs="3.6.0"}
        values: 1x12
      - series: inhw_port_info{job="inhw", instance="canary", port="vf0", role="representor"}
        values: 1x12
      - series: inhw_port_packets_total{job="inhw", instance="canary", port="vf0", path="hardware"}
        values: 0+1500x12
      - series: inhw_port_packets_total{job="inhw", instance="canary", port="vf0", path="software"}
        values: 0+4500x12
    promql_expr_test:
      - expr: version:inhw_offload:ratio_rate1m
        eval_time: 2m
        exp_samples:
          - labels: version:inhw_offload:ratio_rate1m{job="inhw", kernel="6.12", driver="mlx5_core 6.12", firmware="16.35", ovs="3.5.3"}
            value: 0.875
          - labels: version:inhw_offload:ratio_rate1m{job="inhw", kernel="6.12", driver="mlx5_core 6.12", firmware="16.35", ovs="3.6.0"}
            value: 0.25
