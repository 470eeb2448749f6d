apiVersion: v1
kind: Namespace
metadata:
  name: trunkline
---
# The model cache, which every tokenizer, detokenizer and worker mounts.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 200Gi }
---
# Only routers can be reached from outside the namespace.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-routers-are-public
spec:
  podSelector:
    matchExpressions: [{ key: app, operator: NotIn, values: [router] }]
  ingress:
    - from: [{ podSelector: {} }]
