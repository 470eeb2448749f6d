apiVersion: apps/v1
kind: Deployment
metadata:
  name: detokenizer
spec:
  replicas: 2
  selector:
    matchLabels: { app: detokenizer }
  strategy:
    rollingUpdate: { maxSurge: 25%, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app: detokenizer }
    spec:
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      terminationGracePeriodSeconds: 35 # Longer than --drain-timeout.
      containers:
        - name: detokenizer
          image: trunkline-detokenizer
          envFrom:
            - configMapRef: { name: trunkline }
            - configMapRef: { name: model }
            - secretRef: { name: trunkline, optional: true }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          volumeMounts:
            - { name: models, mountPath: /models }
          startupProbe: # No limit in effect: downloading and loading may take hours, and a failed start exits.
            exec: { command: [trunkline, health] }
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 1000000
          readinessProbe: # A rollout stops an old pod only when a new one gets traffic.
            exec: { command: [trunkline, health, --ready] }
            timeoutSeconds: 10
          livenessProbe: # It also fails while the service drains, so it must not act sooner than that ends.
            exec: { command: [trunkline, health] }
            timeoutSeconds: 10
            failureThreshold: 5
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: models }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: detokenizer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: detokenizer }
