"""The numba options, code generation and disk cache shared by all compiled kernels."""

import atexit
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

from llvmlite import binding as llvm  # type: ignore[import-untyped]
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.runtime.nrt import rtsys

logger = logging.getLogger(__name__)

_OPTIONS: Any = {"nopython": True, "fastmath": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Prefixes of numba's symbols: any function, the wrapper that Python calls, and a function's Python globals.
_FUNCTION_PREFIX, _WRAPPER_PREFIX, _ENVIRONMENT_PREFIX = "_ZN", "_ZN7cpython", "_ZN08NumbaEnv"

_pending_warm_ups: set[Callable[[], None]] = set()


def kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` on its first call, with a disk cache, without the GIL, and assuming finite input."""
    return cast(Function, _Kernel(function, targetoptions=_OPTIONS | {"nogil": True}))


def schedule_warm_up(function: Callable[[], None]) -> None:
    """Call the module-level `function` in a second process once a kernel is missing from the disk cache.

    numba compiles on one thread. `function` should call the kernels that this process needs last.
    """
    # In an application that embeds Python, `sys.executable` is the application.
    if Path(sys.executable or "").name.lower().startswith("python"):
        _pending_warm_ups.add(function)


def _start_warm_up(function: Callable[[], None]) -> None:
    """Start the process. Only the disk cache receives its result, so a failure costs nothing but time."""
    script = f"import gc; gc.disable(); from {function.__module__} import {function.__name__} as run; run()"
    with suppress(OSError):
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        threading.Thread(target=process.wait, daemon=True).start()
        atexit.register(process.kill)  # numba writes cache files atomically


class _Kernel(CPUDispatcher):
    """A function that Python calls. A calling kernel links a copy, as the cache holds only machine code."""

    @cached_property
    def _linked_copy(self) -> Any:
        return CPUDispatcher(self.py_func, targetoptions=_OPTIONS | {"no_cpython_wrapper": True})

    @property
    def _numba_type_(self) -> Any:
        return self._linked_copy._numba_type_

    def compile(self, signature: Any) -> Any:
        with global_compiler_lock:
            rtsys.initialize(self.targetctx)
            if not isinstance(self._cache, _KernelCache):
                self._open_cache()
            codegen = cast(Any, self.targetctx).codegen()
            previous_class, codegen._library_class = codegen._library_class, _KernelLibrary
            try:
                return super().compile(signature)
            finally:
                codegen._library_class = previous_class

    def _open_cache(self) -> None:
        """Find a cache directory. That writes a test file, so it waits for the kernel's first call."""
        try:
            self._cache: Any = _KernelCache(self.py_func)
        except RuntimeError:  # no cache directory is writable
            _log_once(
                "compiling kernels in every run; set NUMBA_CACHE_DIR to a writable directory to keep them"
            )


class _KernelLibrary(JITCodeLibrary):
    """Optimizes and emits a kernel once, with its callees. numba would also do so for each callee alone."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        module, wrapper_names = self._final_module, self._list_wrapper_names()
        self._shared_module = module.clone()  # what a caller links
        for function in self.get_defined_functions():
            self._shared_module.get_function(function.name).linkage = "linkonce_odr"
            if not wrapper_names:
                function.linkage = "available_externally"  # emits no machine code
            elif function.name.startswith(_FUNCTION_PREFIX) and function.name not in wrapper_names:
                function.linkage = "internal"
        if not wrapper_names:
            return
        # Loading a kernel imports the module of each environment that remains, so unused ones may be dropped.
        own_names = [name.replace(_WRAPPER_PREFIX, _ENVIRONMENT_PREFIX, 1) for name in wrapper_names]
        for variable in module.global_variables:
            if variable.name.startswith(_ENVIRONMENT_PREFIX) and variable.name not in own_names:
                variable.linkage = "linkonce_odr"
        manager, builder = self._codegen._module_pass_manager()
        manager.run(module, builder)

    def serialize_using_object_code(self) -> Any:
        """Store only the names of the wrappers as bitcode. Parsing all of it would triple the load time."""
        source = "".join(f'define void @"{name}"() {{ ret void }}' for name in self._list_wrapper_names())
        return self.name, "object", (self._get_compiled_object(), llvm.parse_assembly(source).as_bitcode())

    def _list_wrapper_names(self) -> list[str]:
        names = (function.name for function in self.get_defined_functions())
        return [name for name in names if name.startswith(_WRAPPER_PREFIX)]


class _KernelCache(FunctionCache):
    """numba's cache, without importing the compiler's function libraries (and so SciPy) on a hit."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with suppress(OSError):
            if result := self._load_overload(signature, target_context):
                return result
        _log_once("compiling kernels for this CPU; later runs start at once")
        while _pending_warm_ups:
            _start_once(_pending_warm_ups.pop())
        return super().load_overload(signature, target_context)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # a full disk must not fail the call
            super().save_overload(signature, result)


_log_once, _start_once = cache(logger.info), cache(_start_warm_up)
