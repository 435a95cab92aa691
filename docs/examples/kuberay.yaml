# kubectl create secret generic hocket --from-literal=api-key=KEY
# kubectl apply -f docs/examples/kuberay.yaml
# IMAGE is yours: rayproject/ray:2.61.0-py311-gpu with Hocket installed.
#
# Send requests to http://hocket-head-svc:8000, and not to hocket-serve-svc. That one takes in
# every Ready worker, and a worker that holds only shards has no HTTP proxy.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: hocket
spec:
  # After an upgrade, the old cluster stays for as long as a replica may drain. The default is 60.
  rayClusterDeletionDelaySeconds: 600
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: hocket
        route_prefix: /
        import_path: hocket.serve:build_app
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          served_model_name: smol
          deployment_config:
            autoscaling_config:
              min_replicas: 1
              max_replicas: 2
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2 # Hocket reads from this autoscaler which nodes it can add.
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-head
              image: IMAGE
              env: &keys
                - name: HOCKET_API_KEY
                  valueFrom:
                    secretKeyRef: {name: hocket, key: api-key}
              ports:
                - {containerPort: 6379, name: gcs}
                - {containerPort: 8265, name: dashboard}
                - {containerPort: 8000, name: serve}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 600
            containers:
              - name: ray-worker
                image: IMAGE
                env: *keys
                # KubeRay's own probe also asks for the proxy, which runs only beside a Serve replica.
                readinessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  timeoutSeconds: 5
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
