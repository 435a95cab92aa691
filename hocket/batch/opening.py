"""Opens a job's input and output. What is in a store is first copied to a scratch folder."""

from contextlib import ExitStack, closing
from pathlib import Path

from hocket.actors.tasks import off_loop
from hocket.batch.faults import without_secrets
from hocket.batch.files import download, local_path, patiently
from hocket.batch.remote import RemoteStorage
from hocket.batch.requests import RequestFile
from hocket.batch.storage import Storage
from hocket.models.weights.scratch import Scratch


async def open_input(location: str, stack: ExitStack) -> RequestFile:
    path = local_path(location) or await _copy("input", location, stack)
    return await off_loop(RequestFile, without_secrets(location), path)


async def open_output(location: str, stack: ExitStack) -> Storage:
    path = local_path(location)
    storage: Storage
    if path is None:
        storage = RemoteStorage(location, await _copy("output", location, stack))
    elif "runtime_resources" in path.resolve().parts:
        raise ValueError(
            f"the output {location} is inside Ray's temporary copy of the working "
            "directory, and would be lost; give a URL, or a path on shared storage"
        )
    else:
        storage = Storage(location, path)
    return stack.enter_context(closing(storage))


async def _copy(role: str, location: str, stack: ExitStack) -> Path:
    """The path has no file if the store has none."""
    path = stack.enter_context(Scratch()) / role
    await patiently(
        f"read the {role} {without_secrets(location)}", lambda: download(location, path)
    )
    return path
