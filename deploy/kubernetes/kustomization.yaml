apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: trunkline
resources: [fleet.yaml, redis.yaml, router.yaml, tokenizer.yaml, detokenizer.yaml, worker.yaml]
# Build the Dockerfile's targets, push them, and give their names here.
images:
  - { name: trunkline-router, newName: registry.example/trunkline-router }
  - { name: trunkline-tokenizer, newName: registry.example/trunkline-tokenizer }
  - { name: trunkline-detokenizer, newName: registry.example/trunkline-detokenizer }
  - { name: trunkline-worker-cuda, newName: registry.example/trunkline-worker-cuda }
configMapGenerator:
  - name: trunkline # Every service gets these. Any flag can be added as its TRUNKLINE_* variable.
    literals:
      - TRUNKLINE_REDIS_URL=redis://redis:6379/0
      - TRUNKLINE_ENABLE_METRICS=true
  - name: model # The routers do not get these, so new weights restart none. To upgrade, change the path and keep the name.
    literals:
      - TRUNKLINE_MODEL_PATH=ibm-granite/granite-3.1-1b-a400m-instruct
      - TRUNKLINE_SERVED_MODEL_NAME=ibm-granite/granite-3.1-1b-a400m-instruct
