"""A second process that compiles the kernels: one that interprets them cannot."""

import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def _start():
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@functools.cache
def _pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)


def _run(module, name, arguments):
    return getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def compiling(test):
    """Run the body of `test` in that process. Give its assertions a message: pytest does not rewrite them there."""

    @functools.wraps(test)
    def forward(**arguments):
        _pool().submit(_run, test.__module__, test.__name__, arguments).result()

    return forward


def stop():
    if _pool.cache_info().currsize:
        _pool().shutdown()
