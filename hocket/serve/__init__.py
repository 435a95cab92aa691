"""The Ray Serve application: `import_path: hocket.serve:build_app`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hocket.serve.app import build_app

__all__ = ["build_app"]


def __getattr__(name: str) -> Any:
    """Replicas wait for the fleet actor, whose process needs neither Serve nor the engine."""
    if name != "build_app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hocket.serve.app import build_app

    return build_app
