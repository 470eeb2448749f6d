apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  selector:
    matchLabels: { app: worker }
  strategy:
    rollingUpdate: { maxSurge: 25%, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app: worker }
    spec:
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      terminationGracePeriodSeconds: 35 # Longer than --drain-timeout.
      containers:
        - name: worker
          image: trunkline-worker-cuda
          envFrom:
            - configMapRef: { name: trunkline }
            - configMapRef: { name: model }
            - secretRef: { name: trunkline, optional: true }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: shared-memory, mountPath: /dev/shm }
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
        - name: shared-memory
          emptyDir: { medium: Memory }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: worker }
---
# The metric comes from deploy/prometheus-adapter.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worker
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: worker }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric: { name: trunkline_waiting_requests }
        target: { type: AverageValue, averageValue: "8" }
    # A fleet that keeps up has an empty queue, and by that alone would shrink until it did not.
    - type: External
      external:
        metric: { name: trunkline_running_requests }
        target: { type: AverageValue, averageValue: "64" }
  behavior:
    scaleDown: # One at a time, since each takes its cache with it.
      stabilizationWindowSeconds: 600
      policies: [{ type: Pods, value: 1, periodSeconds: 120 }]
