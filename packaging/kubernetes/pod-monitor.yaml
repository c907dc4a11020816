# For the Prometheus Operator. The rules need a scrape at least every 30 s, and a job named inhw.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: inhw
  namespace: inhw
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: inhw
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        # An alert then names the node.
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
