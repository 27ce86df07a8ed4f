"""Gives the cause of a failed download, and the next step."""

import errno
import os

from huggingface_hub import constants, errors

FULL_DISK_MESSAGES = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def explain_download_error(repository_id: str, error: BaseException) -> str:
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    # The client wraps most failures in LocalEntryNotFoundError, whose message does not give the cause.
    error = next((entry for entry in chain if not isinstance(entry, errors.LocalEntryNotFoundError)), error)
    detail = " ".join(str(error).split())
    endpoint, cache = constants.ENDPOINT, constants.HF_HUB_CACHE

    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated; request access at {endpoint}/{repository_id}, then {LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{endpoint} has no such model, or it is private; check the name, and for a private model {LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the cached commit no longer exists; update the cache with `hf download {repository_id}`"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set; unset it to download"
    if isinstance(error, errors.HfHubHTTPError) and error.response is not None:
        status = error.response.status_code
        if status in (401, 403):
            return f"{endpoint} denied access (HTTP {status}: {error.server_message}); {LOG_IN} with a valid token"
        if status == 429 or status >= 500:
            return f"{endpoint} is {'rate-limiting' if status == 429 else 'unavailable'} (HTTP {status}); retry later"
    # The Xet backend reports an errno only in its message.
    if any(message in detail for message in FULL_DISK_MESSAGES):
        return f"the disk of the cache {cache} is full; free some space, or set HF_HUB_CACHE to another directory"
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"the cache {cache} is not writable ({detail}); set HF_HUB_CACHE to a writable directory"
    # Versions of the client use requests, httpx or httpx2, so their base classes are matched by name.
    if {base.__name__ for base in type(error).__mro__} & {"TransportError", "ConnectionError", "Timeout"}:
        return f"{endpoint} is unreachable ({detail}); check the network connection and the proxy settings"
    return f"{type(error).__name__}: {detail}"
