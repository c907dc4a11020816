rule_files: [../recording.rules.yml, ../alerts.rules.yml]
evaluation_interval: 15s

tests:
  - name: switchdev is lost where it was configured or, if no PF is, seen
    interval: 1m
    input_series:
      # pf a is in legacy mode, b has vanished, c is fine, and d was taken out of the config.
      - {series: 'inhw_config_loaded{instance="managed"}', values: 1x4}
      - {series: 'inhw_source_success{instance="managed", source="inventory"}', values: 1x4}
      - {series: 'inhw_eswitch_configured{instance="managed", pf="a"}', values: 1x4}
      - {series: 'inhw_eswitch_configured{instance="managed", pf="b"}', values: 1x4}
      - {series: 'inhw_eswitch_configured{instance="managed", pf="c"}', values: 1x4}
      - {series: 'inhw_eswitch_mode{instance="managed", pf="a", mode="switchdev"}', values: 0x4}
      - {series: 'inhw_eswitch_mode{instance="managed", pf="c", mode="switchdev"}', values: 1x4}
      - {series: 'inhw_eswitch_mode{instance="managed", pf="d", mode="switchdev"}', values: 1 0x3}
      # pf a left switchdev mode, and b was never in it.
      - {series: 'inhw_config_loaded{instance="observed"}', values: 0x4}
      - {series: 'inhw_source_success{instance="observed", source="inventory"}', values: 1x4}
      - {series: 'inhw_eswitch_mode{instance="observed", pf="a", mode="switchdev"}', values: 1 0x3}
      - {series: 'inhw_eswitch_mode{instance="observed", pf="b", mode="switchdev"}', values: 0x4}
      # This config only accepts a cause.
      - {series: 'inhw_config_loaded{instance="tolerant"}', values: 1x4}
      - {series: 'inhw_source_success{instance="tolerant", source="inventory"}', values: 1x4}
      - {series: 'inhw_eswitch_mode{instance="tolerant", pf="a", mode="switchdev"}', values: 1 0x3}
      # Nothing is known of this one.
      - {series: 'inhw_source_success{instance="blind", source="inventory"}', values: 0x4}
      - {series: 'inhw_eswitch_configured{instance="blind", pf="a"}', values: 1x4}
    alert_rule_test:
      - eval_time: 2m
        alertname: InhwSwitchdevLost
        exp_alerts:
          - exp_labels: {severity: critical, instance: managed, pf: a}
            exp_annotations:
              summary: a on managed is not in switchdev mode
              description: &lost Its VFs bypass Open vSwitch, or have no network. Run `inhw plan` on the host.
              runbook: &lost_book docs/alerts.md#inhwswitchdevlost
          - exp_labels: {severity: critical, instance: managed, pf: b}
            exp_annotations:
              {summary: b on managed is not in switchdev mode, description: *lost, runbook: *lost_book}
          - exp_labels: {severity: critical, instance: observed, pf: a}
            exp_annotations:
              {summary: a on observed is not in switchdev mode, description: *lost, runbook: *lost_book}
          - exp_labels: {severity: critical, instance: tolerant, pf: a}
            exp_annotations:
              {summary: a on tolerant is not in switchdev mode, description: *lost, runbook: *lost_book}

  - name: orphaned filters alert when they stay
    interval: 30s
    input_series:
      - {series: 'inhw_orphaned_filters{instance="stuck"}', values: 3x4}
      - {series: 'inhw_orphaned_filters{instance="restarting"}', values: 0 0 0 9 9}
    alert_rule_test:
      - eval_time: 2m
        alertname: InhwOrphanedFilters
        exp_alerts:
          - exp_labels: {severity: warning, instance: stuck}
            exp_annotations:
              summary: stuck has 3 tc filters that Open vSwitch no longer manages
              description: They go on forwarding by old rules. Run `inhw doctor` on the host for the devices and the fix.
              runbook: docs/alerts.md#inhworphanedfilters

  - name: an agent is blind when it is down or a source is stale
    interval: 1m
    input_series:
      - {series: 'up{job="inhw", instance="down"}', values: 0x2}
      - {series: 'up{job="node", instance="other"}', values: 0x2}
      - {series: 'up{job="inhw", instance="hung"}', values: 1x2}
      - {series: 'inhw_source_stale{job="inhw", instance="hung", source="datapath"}', values: 1x2}
      - {series: 'inhw_source_stale{job="inhw", instance="hung", source="tc"}', values: 0x2}
    alert_rule_test:
      - eval_time: 1m
        alertname: InhwAgentBlind
        exp_alerts:
          - exp_labels: {severity: critical, job: inhw, instance: down, source: agent}
            exp_annotations:
              summary: No fresh data from source agent on down
              description: &blind A fallback there could go unseen. Run `journalctl -u inhw` on the host for the reason.
              runbook: &blind_book docs/alerts.md#inhwagentblind
          - exp_labels: {severity: critical, job: inhw, instance: hung, source: datapath}
            exp_annotations:
              {summary: No fresh data from source datapath on hung, description: *blind, runbook: *blind_book}

  - name: drift alerts once a kind, after ten minutes
    interval: 1m
    input_series:
      - {series: 'inhw_drift_info{instance="hv", kind="add-port", target="vf0", state="backed-off"}', values: 1x10}
      - {series: 'inhw_drift_info{instance="hv", kind="add-port", target="vf1", state="backed-off"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: InhwDriftNotRepaired}
      - eval_time: 10m
        alertname: InhwDriftNotRepaired
        exp_alerts:
          - exp_labels: {severity: warning, instance: hv, kind: add-port, state: backed-off}
            exp_annotations:
              summary: "hv differs from its config: add-port (backed-off)"
              description: >-
                Run `inhw plan` on the host for the steps, and `inhw apply` when their interruption is acceptable.
              runbook: docs/alerts.md#inhwdriftnotrepaired
