"""Temporary changes to a loaded Llama or Mixtral, and to the torch functions under it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from torch.nn import functional


class Patch(ExitStack):
    """Undoes everything on exit."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.device = model, model.device
        self.layers = model.model.layers
        self.layer = self.layers[len(self.layers) // 2]  # where a fault in one layer goes
        self._running = None
        for layer in self.layers:
            self.before(layer, lambda *args, _layer=layer, **kwargs: self._enter(_layer))

    def _enter(self, layer: Any) -> None:
        self._running = layer

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original function, then its arguments."""
        original = getattr(owner, name)
        replacement = lambda *args, **kwargs: wrapper(original, *args, **kwargs)  # noqa: E731
        self.enter_context(mock.patch.object(owner, name, replacement))

    def before(self, module: Any, change: Callable[..., Any]) -> None:
        """`change` gets the module's arguments, and may return a new first one."""
        hook = module.register_forward_pre_hook(
            lambda _, args, kwargs: (
                None if (first := change(*args, **kwargs)) is None else ((first, *args[1:]), kwargs)
            ),
            with_kwargs=True,
        )
        self.callback(hook.remove)

    def after(self, module: Any, change: Callable[[Any], Any]) -> None:
        self.callback(module.register_forward_hook(lambda _, __, output: change(output)).remove)

    def attention(self, wrapper: Callable[..., Any], one_layer: bool = False) -> None:
        """`wrapper(attend, query, key, value, **settings)` replaces the attention kernel."""

        def dispatch(attend: Any, *args: Any, **settings: Any) -> Any:
            if one_layer and self._running is not self.layer:
                return attend(*args, **settings)
            return wrapper(attend, *args, **settings)

        self.around(functional, "scaled_dot_product_attention", dispatch)

    def modules(self, name_ending: str) -> list[Any]:
        return [m for m in self.model.modules() if type(m).__name__.endswith(name_ending)]
