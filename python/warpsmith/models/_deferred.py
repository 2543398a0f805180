"""A tensor whose values are computed only when something needs them."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# These reach a tensor's memory without going through the dispatcher.
_BY_MEMORY = {
    *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.tolist, Tensor.__repr__),
    *(Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.untyped_storage, Tensor.data_ptr),
}


class Source(Protocol):
    def read(self) -> Tensor:
        """The values, contiguous and with no history."""

    def kept(self) -> Tensor:
        """The same, in memory that later reads see, so that a write to it holds."""


class DeferredTensor(Tensor):
    """Its shape, dtype and device cost nothing, and nor does a view of it."""

    source: Source

    @classmethod
    def like(cls, model: Tensor, device: torch.device, source: Source) -> Any:
        """`model` is a tensor on the meta device."""
        tensor = Tensor._make_wrapper_subclass(
            cls, model.shape, model.stride(), model.storage_offset(), dtype=model.dtype,
            device=device,
        )  # fmt: skip
        tensor.source = source
        return tensor

    def _in(self, whole: Tensor) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            place = self.shape, self.stride(), self.storage_offset()
            return whole.flatten().view(self.dtype).as_strided(*place)

    def computed(self) -> Tensor:
        return self._in(self.source.read())

    def outside_dispatcher(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        plain = self._in(self.source.kept()).detach().requires_grad_(self.requires_grad)
        return function(plain, *args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in _BY_MEMORY:
                return args[0].outside_dispatcher(func, *args[1:], **(kwargs or {}))
            return func(*args, **(kwargs or {}))

    def _viewed(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Views are worked out on the meta device."""
        shadow = torch.empty(2**40, dtype=self.dtype, device="meta")
        shadow = shadow.as_strided(self.shape, self.stride(), self.storage_offset())
        views = func(shadow, *args, **kwargs)
        with torch.inference_mode(self.is_inference()):
            return tree_map_only(Tensor, lambda x: self.like(x, self.device, self.source), views)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # under inference_mode
            return func.decompose(*args, **kwargs)
        if func.is_view and isinstance(args[0], DeferredTensor):
            return args[0]._viewed(func, args[1:], kwargs)
        if torch.Tag.inplace_view in func.tags and func is not torch.ops.aten.detach_.default:
            raise RuntimeError(f"warpsmith: {func} cannot reshape this tensor; clone it first")
        parameters = func._schema.arguments
        given = {**dict(zip((p.name for p in parameters), args, strict=False)), **kwargs}
        targets = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        for target in tree_leaves(targets):
            if isinstance(target, DeferredTensor):
                target.source.kept()
        args, kwargs = tree_map_only(DeferredTensor, DeferredTensor.computed, (args, kwargs))
        result = func(*args, **kwargs)
        return targets[0] if len(targets) == 1 and isinstance(result, Tensor) else result
