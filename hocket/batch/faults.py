"""What a store's error means: whether it may pass, and how to say it without a URL's secrets.

Each store has errors of its own, and its package need not be installed. So they are known by
their HTTP status or by the names of their classes.
"""

import errno
import ftplib
import re
import ssl

_LASTING = (
    FileNotFoundError,
    IsADirectoryError,
    NotImplementedError,
    PermissionError,
    ftplib.error_perm,
    ssl.SSLCertVerificationError,
)
# As in botocore's NoCredentialsError and SSOTokenLoadError, Google's RefreshError, and Azure's
# and paramiko's errors of authentication.
_CREDENTIALS = re.compile("Credential|Authentication|Token|RefreshError|ProfileNotFound|Logon")
_USER = re.compile(r"(?<=://)([^\s/]*:\S*|[^\s/]*)@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s']+|\?[^\s']*=[^\s']*")
# With a `?` before an `@`, either of the two may be a part of a secret.
_EITHER = re.compile(r"(?<=://)[^\s?]*\?[^\s@]*@[^\s']*")


def without_secrets(text: str) -> str:
    """A URL may have a password before its host, and a signature or a token in its query."""
    return _QUERY.sub(r"\1?...", _USER.sub("...@", _EITHER.sub("...", text)))


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def may_pass(error: Exception) -> bool:
    """One that is not known to last may pass."""
    if status := _status(error):
        return status >= 500 or status in (408, 429)
    return not (isinstance(error, _LASTING) or is_disk_full(error) or _lacks_credentials(error))


def explain(error: Exception) -> str:
    said = f"{type(error).__name__}: {without_secrets(str(error))}".removesuffix(": ")
    if _lacks_credentials(error):
        return f"the credentials are missing, wrong or expired ({said})"
    if _status(error) == 403 or isinstance(error, PermissionError):
        return f"access is forbidden ({said})"
    if isinstance(error, NotImplementedError):
        return f"this kind of store cannot do that ({said})"
    return said


def _lacks_credentials(error: Exception) -> bool:
    if isinstance(error, ftplib.error_perm):
        return str(error).startswith("530")
    return _status(error) == 401 or bool(_CREDENTIALS.search(type(error).__name__))


def _status(error: Exception) -> int | None:
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs
        return 403
    for holder in error, getattr(error, "response", None):
        for name in "status", "status_code", "code":
            status = getattr(holder, name, None)
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None
