# serve deploy docs/examples/models.yaml
http_options:
  host: 127.0.0.1 # Set an API key before you open this to a network.
  port: 8000
applications:
  - name: hocket
    route_prefix: /
    import_path: hocket.serve:build_app
    args:
      max_num_seqs: 64 # for each model that does not set its own
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          served_model_name: smol
        - model: sentence-transformers/all-MiniLM-L6-v2
          served_model_name: embedder
          max_num_seqs: 128
          deployment_config:
            autoscaling_config:
              min_replicas: 0
              max_replicas: 2
