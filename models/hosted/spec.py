"""What a shard builds a hosted model from. Nothing here needs torch."""

from hocket.models.model import Spec


class HostedSpec(Spec, frozen=True, kw_only=True):
    config: str  # config.json, with the user's overrides
    resolved: str = "{}"  # as transformers reads that, with every default: updates compare it
    # Where its own code is, if that may run: a folder, or a hub repository and a commit.
    code: tuple[str, str | None] | None = None
    code_digests: tuple[str, ...] = ()  # of a folder's Python files, which shards import again
