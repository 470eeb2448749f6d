# One worker on two nodes: a pipeline of two stages, with 8 GPUs in each. List it in kustomization.yaml in place of
# worker.yaml. The pods' index label needs Kubernetes 1.28.
apiVersion: v1
kind: Service
metadata:
  name: multi-node-worker
spec:
  clusterIP: None
  publishNotReadyAddresses: true # No node is ready before it has found node 0.
  selector: { app: worker, group: multi-node-worker }
  ports:
    - { name: rendezvous, port: 5000 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: multi-node-worker
spec:
  serviceName: multi-node-worker
  replicas: 2 # As --nnodes.
  podManagementPolicy: Parallel
  updateStrategy: { type: OnDelete } # Nodes must agree, so after a change delete all of the pods together.
  selector:
    matchLabels: { app: worker, group: multi-node-worker }
  template:
    metadata:
      labels: { app: worker, group: multi-node-worker }
    spec:
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      terminationGracePeriodSeconds: 35 # Longer than --drain-timeout.
      containers:
        - name: worker
          image: trunkline-worker-cuda
          args:
            - worker
            - --tp-size=8
            - --pp-size=2
            - --nnodes=2
            # Node 0 listens on this name. In full, it is in that pod's /etc/hosts, so it resolves before DNS has it.
            - --dist-init-addr=multi-node-worker-0.multi-node-worker.$(NAMESPACE).svc.cluster.local:5000
            - --dist-timeout=86400 # One node may wait while another downloads the model.
          env:
            - name: NAMESPACE
              valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
            - name: TRUNKLINE_NODE_RANK
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" } }
          envFrom:
            - configMapRef: { name: trunkline }
            - configMapRef: { name: model }
            - secretRef: { name: trunkline, optional: true }
          resources:
            requests: { cpu: "32", memory: 128Gi }
            limits: { nvidia.com/gpu: 8 } # For RDMA between the nodes, add your cluster's resource for it.
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: shared-memory, mountPath: /dev/shm }
          startupProbe: # No limit in effect: downloading and loading may take hours, and a failed start exits.
            exec: { command: [trunkline, health] }
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 1000000
          livenessProbe: # When one node is lost, the worker exits on all of them, and they restart.
            exec: { command: [trunkline, health] }
            timeoutSeconds: 10
            failureThreshold: 5
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: models }
        - name: shared-memory
          emptyDir: { medium: Memory }
