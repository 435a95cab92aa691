"""Each stream over HTTP is a socket, and a process usually starts with room for 1,024 files."""

import resource


def make_room_for_sockets(count: int) -> None:
    """And for as many other files, as far as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(2 * count, hard)
    if wanted > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
