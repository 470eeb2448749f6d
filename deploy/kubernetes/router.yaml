apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 2
  selector:
    matchLabels: { app: router }
  template:
    metadata:
      labels: { app: router }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "30000" }
    spec:
      enableServiceLinks: false # A Service named trunkline would set TRUNKLINE_PORT.
      securityContext: { runAsNonRoot: true }
      # A router's streams cannot move to another, so it drains for long.
      terminationGracePeriodSeconds: 620
      containers:
        - name: router
          image: trunkline-router
          args: [router, --drain-timeout, "600"]
          envFrom:
            - configMapRef: { name: trunkline }
            - secretRef: { name: trunkline, optional: true }
          ports: [{ name: http, containerPort: 30000 }]
          resources:
            requests: { cpu: "1", memory: 1Gi }
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] } # Until the Service has stopped sending it requests.
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe: # Not /health, which fails when the workers do.
            tcpSocket: { port: http }
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: { app: router }
  ports: [{ name: http, port: 30000 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: router }
