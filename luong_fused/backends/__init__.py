"""The two implementations of the primitives in `interface`, and the choice between them."""

from .choice import backend_name, is_reference, load, use_backend

__all__ = ["backend_name", "is_reference", "load", "use_backend"]
