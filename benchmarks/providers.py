"""The names of the providers, which are the implementations that a benchmark case times."""

BASELINES = ("eager", "compile", "sdpa")
PYTORCH_PROVIDERS = ("tutorial", "lstm alone", *BASELINES)
FORCED_LAUNCH_PROVIDERS = ("one launch", "separate launches")  # the decoder, whatever it would choose
FUSED_PROVIDERS = (
    *("function", "module", "bind", "no weights", "every step"),
    *(*FORCED_LAUNCH_PROVIDERS, "decoder", "fuse"),
)


def get_primary_provider(mode: str) -> str:
    """Return the provider of this library that a user would call in `mode`."""
    primary = {"sequence": "function", "step": "function", "loop": "bind", "model": "fuse"}
    return "bind" if mode.startswith("with ") else primary.get(mode, "decoder")
