"""`generate`: our own decoding loop where it can stand in for the model's, else the model's."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import _backend, _observe
from ...errors import UnsupportedError
from .._patching import check_model
from .._rules import release_refusal
from ._sessions import forget_session, session_of
from ._unsupported import Unsupported

__all__ = ["forget_session", "generate"]


def generate(
    model: nn.Module, input_ids: Tensor | None = None, *, seed: int | None = None, **options: Any
) -> Any:
    """As `model.generate(input_ids, **options)`, with one CUDA graph for each step.

    Sampling follows `torch.manual_seed`, or else `seed`. Models and options that the loop does not
    know go through the model's own `generate`; under `backend("native")` they raise instead, with
    the reason.
    """
    check_model("generate", model)
    if not callable(getattr(model, "generate", None)):
        came = f"is a {type(model).__name__}, which has no `generate`"
        raise TypeError(f"warpsmith.generate: `model` {came}; wanted a model of transformers")
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int)):
        raise TypeError(f"warpsmith.generate: `seed` is {seed!r}; wanted an integer or None")
    if input_ids is None:
        input_ids = options.pop("inputs", None)
    try:
        return _generate(model, input_ids, seed, options)
    except Unsupported as unsupported:
        reason = str(unsupported)
    if _backend.current() == "native":
        raise UnsupportedError(f"warpsmith.generate cannot run this natively: {reason}")
    _observe.note("generate", None, reason)
    gpus = {tensor.device.index for tensor in model.parameters() if tensor.is_cuda}
    with torch.random.fork_rng(sorted(gpus), enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed % 2**63)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed % 2**63)
        given = {} if input_ids is None else {"input_ids": input_ids}
        is_text = getattr(model, "main_input_name", "input_ids") == "input_ids"
        own: Any = model.generate
        return own(**given, **options) if is_text else own(input_ids, **options)


def _generate(
    model: nn.Module, input_ids: Tensor | None, seed: int | None, options: dict[str, Any]
) -> Tensor:
    if not any(type(module).__module__.startswith("transformers.") for module in model.modules()):
        raise Unsupported("the model is not one of transformers")
    if reason := release_refusal("transformers"):
        raise Unsupported(reason)
    from ._network import Network, language_model_of
    from ._request import read_request
    from ._session import Session

    model = language_model_of(model)
    with session_of(model, Session).turn() as session, torch.inference_mode(False), torch.no_grad():
        network = Network(model)
        request = read_request(model, input_ids, options)
        if seed is None and request.rule.temperature > 0:
            # From the CPU's generator, which another thread's capture does not hold.
            seed = int(torch.randint(2**62, (), device="cpu"))
        with torch.autocast(network.device.type, enabled=False):
            return session.generate(network, request, (seed or 0) % 2**63)
