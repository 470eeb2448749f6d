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
      securityContext: { runAsNonRoot: true, runAsUser: 999, fsGroup: 999 }
      containers:
        - name: redis
          image: redis:8
          # Sessions survive a restart, and are never evicted: the routers refuse more past --max-sessions-mib.
          args: [--dir, /data, --appendonly, "yes", --save, "", --protected-mode, "no", --maxmemory-policy, noeviction]
          volumeMounts:
            - { name: data, mountPath: /data }
          resources:
            requests: { cpu: 250m, memory: 1536Mi }
          readinessProbe:
            exec: { command: [redis-cli, ping] }
          livenessProbe:
            tcpSocket: { port: 6379 }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: redis }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: redis
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 8Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: { app: redis }
  ports: [{ port: 6379 }]
