"""What is known about libraries, whose code is not watched.

A library's function is pure only if this file says so. Any other makes the call run plainly.
"""

import enum
import functools
import types
from typing import Any

from aiogpu._origins import is_standard

_OTHERS = "aiogpu anyio cuda cupy cupy_backends cupyx jax numba numpy nvmath scipy torch uvloop"

# The longest prefix of a function's or a class's full name decides.
_PURE = """
    abc builtins cmath collections contextlib copy dataclasses enum fractions functools heapq bisect
    itertools math numbers operator reprlib types typing argparse.Namespace datetime.timedelta
    aiogpu cupy cupyx numpy scipy.special
    cupy.cuda.stream.get_current_stream cupy.cuda.cufft cupy.cuda.function cupy.cuda.nvtx
    asyncio.exceptions asyncio.locks asyncio.queues asyncio.taskgroups asyncio.tasks
    asyncio.timeouts asyncio.Future anyio.CancelScope anyio.Event anyio.Lock anyio.Semaphore
    anyio.create_memory_object_stream anyio.create_task_group anyio.lowlevel.checkpoint anyio.sleep
"""
_IMPURE = """
    builtins.import__ builtins.breakpoint builtins.eval builtins.exec builtins.globals builtins.id
    builtins.input builtins.open builtins.print contextlib.chdir contextlib.redirect_stderr
    contextlib.redirect_stdout functools.lru_cache_wrapper
    aiogpu._api.info.memory aiogpu._api.stats aiogpu._api.trace aiogpu.Launch aiogpu.Trace
    asyncio.tasks.all_tasks asyncio.tasks.current_task asyncio.tasks.run_coroutine_threadsafe
    cupy.cuda cupy._io cupy.get_default_memory_pool cupy.random cupyx.profiler
    numpy.fromfile numpy.genfromtxt numpy.load numpy.loadtxt numpy.memmap numpy.random numpy.save
    numpy.savetxt numpy.set_printoptions numpy.seterr numpy.savez numpy.savez_compressed
    numpy.datetime64
"""
_VERDICTS = dict.fromkeys(_PURE.split(), True) | dict.fromkeys(_IMPURE.split(), False)

# The classes of objects that never change, beside functions and classes.
_CONSTANT = """
    aiogpu.Kernel aiogpu.halo.Grid aiogpu._api.scopes.Scope collections.tuplegetter enum.property
    cupy._core._gufuncs.GUFunc cupy._core._kernel cupy._core._reduction cupy._core.fusion.Fusion
    cupy._core.raw cupy._functional.vectorize cupy._indexing.generate cupy.ElementwiseKernel
    cupy.RawKernel cupy.RawModule cupy.ReductionKernel cupy.ufunc cupyx.jit
    numpy.finfo numpy.iinfo numpy.lib._index_tricks_impl numpy.ufunc
    operator types.GenericAlias types.UnionType typing
"""
_CONSTANTS = tuple(f"{name}." for name in _CONSTANT.split())
_DESCRIPTORS = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)

# Classes whose own code keeps no state in an instance.
_PASSIVE = """
    builtins.object builtins.dict builtins.frozenset builtins.list builtins.mappingproxy
    builtins.set builtins.tuple collections.Counter collections.OrderedDict collections.defaultdict
    collections.deque collections.ChainMap collections.UserDict collections.UserList
    abc.ABC argparse.AttributeHolder argparse.Namespace types.SimpleNamespace
    typing.Generic typing.Protocol contextlib.AbstractContextManager
    contextlib.AbstractAsyncContextManager contextlib.ContextDecorator
"""
_PASSIVE_CLASSES = frozenset(_PASSIVE.split())

NAMESPACES = {"argparse.Namespace", "types.SimpleNamespace"}
WRAPPERS = {"collections.ChainMap", "collections.UserDict", "collections.UserList"}
"""Their own code reads their attributes."""

# These reach attributes that no line names.
_REFLECTIVE = """
    builtins.delattr builtins.dir builtins.getattr builtins.hasattr builtins.setattr builtins.vars
    copy.copy copy.deepcopy copy.replace dataclasses.asdict dataclasses.astuple dataclasses.replace
    operator.attrgetter operator.methodcaller
"""
REFLECTIVE = frozenset(_REFLECTIVE.split())


def is_library(module: object) -> bool:
    """From a module's name."""
    return isinstance(module, str) and _is_a_package_of_theirs(module.partition(".")[0])


def is_library_module(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType) and is_library(value.__name__)


def full_name(value: Any) -> str:
    """That of a function or a class, or else of the object's class. `_operator` is `operator`."""
    if not (issubclass(type(value), type) or is_function(value)):
        value = type(value)
    module = getattr(value, "__module__", None) or ""
    if isinstance(value, types.FunctionType):  # `functools.wraps` changes `__module__`
        wraps_users = not is_library(module)
        module = value.__globals__.get("__name__", "") if wraps_users else module
    return f"{module.lstrip('_')}.{value.__name__.lstrip('_') or value.__name__}"


def is_function(value: Any) -> bool:
    kind = type(value)
    compiled = kind.__name__ in ("cython_function_or_method", "_ArrayFunctionDispatcher")
    return compiled or kind is types.FunctionType or kind is types.BuiltinFunctionType


def is_pure(value: Any) -> bool:
    """Whether a library's object does the same at every call, and keeps nothing of it."""
    if isinstance(value, _DESCRIPTORS):
        return True
    name = full_name(value)
    if not (isinstance(value, type) or is_function(value)):
        if not f"{name}.".startswith(_CONSTANTS):
            return False
    elif isinstance(value, type) and issubclass(value, BaseException):
        return True
    return _verdict(name)


def where_it_wraps(value: Any) -> str:
    """The attribute in which a library's decorator keeps a function of the user's, if it does."""
    if type(value) is types.FunctionType:
        if "registry" in vars(value):  # of `singledispatch`
            return "registry"
        wrapped = vars(value).get("__wrapped__")
        module = getattr(getattr(wrapped, "func", wrapped), "__module__", "builtins")
        return "" if wrapped is None or is_library(module) else "__wrapped__"
    return "func" if full_name(value) == "cupy._core.fusion.Fusion" else ""


def is_python_class(kind: type) -> bool:
    """Whether it is the user's, and all that its instances hold is in their attributes."""
    return not is_library(kind.__module__) and not any(
        getattr(member, "__objclass__", None) is kind or getattr(member, "__self__", None) is kind
        for name, member in vars(kind).items()
        if isinstance(member, (*_DESCRIPTORS, types.BuiltinFunctionType))
        and not isinstance(member, types.MemberDescriptorType)
        and name not in ("__dict__", "__weakref__")
    )


def has_base(kind: type, names: set[str]) -> bool:
    return any(full_name(base) in names for base in kind.__mro__)


def is_transparent(kind: type) -> bool:
    """Whether reading an instance's attributes and items tells all about it."""
    return issubclass(kind, enum.Enum) or all(
        (is_python_class(base) and "__getattribute__" not in vars(base))
        or full_name(base) in _PASSIVE_CLASSES
        or base.__module__ == "collections.abc"
        for base in kind.__mro__
    )


@functools.cache
def _is_a_package_of_theirs(name: str) -> bool:
    return name in _OTHERS.split() or is_standard(name)


@functools.cache
def _verdict(name: str) -> bool:
    return bool(name) and _VERDICTS.get(name, _verdict(name.rpartition(".")[0]))
