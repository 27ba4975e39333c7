"""The names through which pickles of earlier releases load a backend. They must not move."""

from impls.interface.functions import get_backend

named = _named = get_backend
