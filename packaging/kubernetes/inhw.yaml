# inhw on each node, only observing. docs/kubernetes.md explains each privilege and mount.
apiVersion: v1
kind: Namespace
metadata:
  name: inhw
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: inhw
  namespace: inhw
data:
  config.toml: |
    [metrics]
    listen = "0.0.0.0:9947"
    repair = false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: inhw
  namespace: inhw
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: inhw
  template:
    metadata:
      labels:
        app.kubernetes.io/name: inhw
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      nodeSelector:
        # A node with no offloading NIC has nothing to report.
        inhw/offload: "true"
      tolerations:
        - operator: Exists
          effect: NoSchedule
      containers:
        - name: inhw
          image: inhw
          args: [run]
          ports:
            - name: metrics
              containerPort: 9947
          # Not /healthz: it fails when Open vSwitch does, and that is when the metrics are wanted.
          readinessProbe:
            httpGet:
              path: /metrics
              port: metrics
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, DAC_OVERRIDE, SYSLOG]
            seccompProfile:
              type: RuntimeDefault
            seLinuxOptions:
              type: spc_t
          volumeMounts:
            - {name: config, mountPath: /etc/inhw, readOnly: true}
            - {name: ovs, mountPath: /run/openvswitch, readOnly: true}
            - {name: units, mountPath: /run/systemd/units, readOnly: true}
            - {name: debugfs, mountPath: /sys/kernel/debug, readOnly: true}
            - {name: boot, mountPath: /boot, readOnly: true}
            - {name: modules, mountPath: /usr/lib/modules, readOnly: true}
            - {name: state, mountPath: /var/lib/inhw}
            - {name: run, mountPath: /run/inhw}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: inhw}}
        - {name: ovs, hostPath: {path: /run/openvswitch, type: Directory}}
        - {name: units, hostPath: {path: /run/systemd/units, type: DirectoryOrCreate}}
        - {name: debugfs, hostPath: {path: /sys/kernel/debug, type: Directory}}
        - {name: boot, hostPath: {path: /boot, type: Directory}}
        - {name: modules, hostPath: {path: /lib/modules, type: Directory}}
        - {name: state, emptyDir: {}}
        - {name: run, emptyDir: {medium: Memory}}
        - {name: tmp, emptyDir: {}}
