apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  strategy: { type: Recreate } # Two at once would each know half of the fleet.
  selector:
    matchLabels: { app: redis }
  template:
    metadata:
      labels: { app: redis }
    spec:
      securityContext: { runAsNonRoot: true, runAsUser: 999 }
      containers:
        - name: redis
          image: redis:8
          args: [--save, "", --protected-mode, "no", --maxmemory, 1gb, --maxmemory-policy, volatile-lru]
          resources:
            requests: { cpu: 250m, memory: 1536Mi }
          readinessProbe:
            exec: { command: [redis-cli, ping] }
          livenessProbe:
            tcpSocket: { port: 6379 }
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: { app: redis }
  ports: [{ port: 6379 }]
