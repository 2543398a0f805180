"""Lets `save_pretrained` and `from_pretrained` take quantised models, without importing
transformers before the user does.
"""

import contextlib
import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

from ..quantization.format import VERSION
from ._patching import as_method, bind
from ._quantized_linear import QuantizedLinear
from ._quantized_module import QuantizedStack
from ._rules import release_refusal
from ._state import formats_of, plain_name, whole_state

METHOD = "warpsmith"
_REGISTRY = "transformers.quantizers.auto"
_ABSENT = object()


@contextlib.contextmanager
def _described(model: Any) -> Iterator[None]:
    """Only while it is saved, since other models may share the config."""
    layers, config = formats_of(model), model.config
    described = {"quant_method": METHOD, "format_version": VERSION, "layers": layers}
    changes = [(config, "quantization_config", described if layers else _ABSENT)]
    head, table = model.get_output_embeddings(), None
    with contextlib.suppress(NotImplementedError):
        table = model.get_input_embeddings()
    # A head that is quantised, or once was, has a weight of its own.
    if isinstance(head, QuantizedLinear) or (
        isinstance(head, nn.Linear) and head.weight is not getattr(table, "weight", head.weight)
    ):
        changes += [(x, "tie_word_embeddings", False) for x in (config, config.get_text_config())]
    before = [(target, name, vars(target).get(name, _ABSENT)) for target, name, _ in changes]

    def apply(settings: list[tuple[Any, str, Any]]) -> None:
        for target, name, value in settings:
            vars(target).pop(name, None) if value is _ABSENT else vars(target).update({name: value})

    apply(changes)
    try:
        yield
    finally:
        apply(before)


@as_method
def save_pretrained(model: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
    options |= dict(zip(("is_main_process", "state_dict"), args, strict=False))
    if len(args) > 2:
        raise TypeError("save_pretrained of a quantised model takes its other options by keyword")
    if not getattr(model, "_hf_peft_config_loaded", False):
        state = options.get("state_dict") or whole_state(model)
        options["state_dict"] = {plain_name(name): value for name, value in state.items()}
        # A plain model has a stack's weight under the stack's own name.
        for name, module in model.named_modules():
            if isinstance(module, QuantizedStack):
                options["state_dict"].pop(f"{plain_name(name)}.weight", None)
                options["state_dict"][plain_name(name)] = module.stop_mark()
    # The conversions back to a family's first layout know nothing of codes.
    if formats_of(model):
        options["save_original_format"] = False
    with _described(model):
        return type(model).save_pretrained(model, save_directory, **options)


def make_saveable(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and hasattr(type(module), "base_model_prefix"):
            bind(module, "save_pretrained")


def _register() -> None:
    if release_refusal("transformers") is None:
        importlib.import_module(f"{__package__}._quantizer")


class _AwaitsRegistry(importlib.abc.MetaPathFinder):
    """Adds our quantizer as soon as the registry has been imported."""

    _is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_with_transformers() -> None:
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AwaitsRegistry())
