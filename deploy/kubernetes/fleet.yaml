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
# Only trunkline's own pods can reach Redis and the gRPC ports. Add a trainer's label here if it sends weights by NCCL.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-routers-are-public
spec:
  podSelector:
    matchExpressions: [{ key: app, operator: In, values: [redis, tokenizer, detokenizer, worker] }]
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{ key: app, operator: In, values: [router, tokenizer, detokenizer, worker] }]
