"""The Ray Serve application: `import_path: hocket.serve:build_app`."""

from hocket.serve.app import build_app

__all__ = ["build_app"]
