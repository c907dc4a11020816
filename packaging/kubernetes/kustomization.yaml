apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [inhw.yaml, pod-monitor.yaml, rules.yaml]
images:
  # Where you pushed the image that `make image` built.
  - name: inhw
    newName: registry.example/inhw
    newTag: 0.2.0
