"""Log why a call left its fastest dispatch path."""

import logging

import torch

_logger = logging.getLogger("luong_fused")
_logged_messages: set[tuple[str, str]] = set()


@torch.compiler.assume_constant_result  # so it runs while torch.compile traces, and breaks no graph
def log_fallback(what: str, reason: str) -> bool:
    """Log "`what`, because `reason`" at INFO, once for each message. Return whether it was new."""
    is_new = _logger.isEnabledFor(logging.INFO) and (what, reason) not in _logged_messages
    if is_new:
        _logged_messages.add((what, reason))
        _logger.info("%s, because %s", what, reason)
    return is_new
