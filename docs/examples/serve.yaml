# serve deploy docs/examples/serve.yaml
http_options:
  host: 127.0.0.1 # Set an API key before you open this to a network.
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
