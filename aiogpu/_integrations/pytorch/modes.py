"""Takes PyTorch's thread-local settings along to another thread."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from aiogpu._integrations.pytorch.guard import set_modes, users_modes

_DEVICES = ("cpu", "cuda")


def are_bound_to_this_thread() -> bool:
    """Whether something is watching that no other thread could report to, as a profiler is."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # which raises if there are any
            return bool(torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled())
    except RuntimeError:
        return True


class Modes:
    """This thread's grad mode, inference mode, autocast and default device, as they are now."""

    def __init__(self) -> None:
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = {
            device: torch.get_autocast_dtype(device)
            for device in _DEVICES
            if torch.is_autocast_enabled(device)
        }
        self._cache = torch.is_autocast_cache_enabled()
        self._function_modes = users_modes()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=self._cache))
            if self._function_modes or torch._C._len_torch_function_stack():  # as the guard
                stack.callback(set_modes, users_modes())
                set_modes(self._function_modes)
            yield
