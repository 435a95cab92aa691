"""Looking at the processes that a test has started."""

import ipaddress
import os
from contextlib import suppress

import psutil


def alive(processes):
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def family(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def named(processes, name):
    """The one whose command begins with this, leaving out its folder."""
    found = []
    for process in alive(processes):
        with suppress(psutil.NoSuchProcess, IndexError):
            if process.cmdline()[0].rpartition("/")[2].startswith(name):
                found.append(process)
    (process,) = found
    return process


def ray_environment():
    """For a process that is to join this one's private Ray."""
    from hocket.actors.hosts.ray_cluster import Cluster

    return os.environ | Cluster.private.environment


def beyond_loopback(processes):
    """Their sockets that listen on, or are connected to, any other address."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for socket in process.net_connections("inet"):
                address = ipaddress.ip_address((socket.raddr or socket.laddr).ip)
                if not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
                    found.append((" ".join(process.cmdline())[:80], socket))
    return found
