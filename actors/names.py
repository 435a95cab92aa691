"""What a replica is called in the log, and what Ray calls its actors and its placement group."""

import re
import secrets
from dataclasses import dataclass

from hocket.runtime.config import Role

_LONGEST_MODEL = 64  # characters, from the end, which is where paths differ


@dataclass(frozen=True)
class ReplicaName:
    id: int = 0
    role: Role = "both"

    def __str__(self) -> str:
        return f"Replica {self.id}" if self.role == "both" else f"Replica {self.id} ({self.role})"


class RayNames:
    """For one start of a replica. Ray refuses a name that is in use, so each has a random end."""

    def __init__(self, model: str, replica: ReplicaName) -> None:
        model = re.sub(r"[^\w./-]+", "_", model)[-_LONGEST_MODEL:]
        role = "replica" if replica.role == "both" else replica.role
        self._prefix = f"hocket:{model}:{role}-{replica.id}"
        self._start = secrets.token_hex(5)

    @property
    def group(self) -> str:
        return f"{self._prefix}:{self._start}"

    def actor(self, part: str) -> str:
        return f"{self._prefix}:{part}:{self._start}"
