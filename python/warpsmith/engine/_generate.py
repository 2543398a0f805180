"""`generate`: our own decoding loop where it can stand in for the model's, else the model's."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from .. import _backend, _observe
from ..errors import UnsupportedError
from ..models._graphs import RELEASES
from ..models._patching import METHODS, check_model
from ..models._report import COSTS
from ..models._rules import release_refusal
from ..models._slower import warn_slower
from ..ops._rounding import FP8
from ._own_loop import Seeded, is_in_own_loop, own_generate, within_own_loop
from ._sessions import forget_session, session_of
from ._unsupported import Unsupported

_BY_POSITION = ("generation_config", "logits_processor", "stopping_criteria")


def generate(
    model: nn.Module,
    input_ids: Tensor | None = None,
    *more: Any,
    seed: int | None = None,
    kv_dtype: torch.dtype | None = None,
    **options: Any,
) -> Any:
    """As `model.generate(input_ids, generation_config, **options)`, on our decoding loop.

    Each decode step is one CUDA graph. Sampling follows `seed` if it is given, and otherwise
    `torch.manual_seed`. Models and options that the loop does not know go through the model's own
    `generate`. Under `backend("native")` they raise an error instead, which gives the reason.

    `kv_dtype=torch.float8_e4m3fn` keeps the KV cache of our loop in fp8.
    """
    check_model("generate", model)
    if not callable(getattr(model, "generate", None)):
        came = f"is a {type(model).__name__}, which has no `generate`"
        raise TypeError(f"warpsmith.generate: `model` {came}; wanted a model of transformers")
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int)):
        raise TypeError(f"warpsmith.generate: `seed` is {seed!r}; wanted an integer or None")
    if kv_dtype not in (None, FP8):
        raise ValueError(f"warpsmith.generate: `kv_dtype` is {kv_dtype!r}; wanted None or {FP8}")
    if len(more) > len(_BY_POSITION) or any(name in options for name in _BY_POSITION[: len(more)]):
        wanted = f"`input_ids`, then at most {', '.join(_BY_POSITION)}, each once"
        raise TypeError(f"warpsmith.generate: too many arguments by position; wanted {wanted}")
    options |= dict(zip(_BY_POSITION, more, strict=False))
    if input_ids is None:
        input_ids = options.pop("inputs", None)
    try:
        return _generate(model, input_ids, seed, options, kv_dtype)
    except Unsupported as unsupported:
        reason, remedy = str(unsupported), unsupported.remedy
    if _backend.current() == "native":
        raise UnsupportedError(f"warpsmith.generate cannot run this natively: {reason}")
    _note_own_loop(model, reason, remedy or "Call model.generate for such cases.")
    with within_own_loop(), contextlib.nullcontext() if seed is None else Seeded(seed % 2**63):
        given = {} if input_ids is None else {"input_ids": input_ids}
        is_text = getattr(model, "main_input_name", "input_ids") == "input_ids"
        own = own_generate(model)
        return own(**given, **options) if is_text else own(input_ids, **options)


def _note_own_loop(model: nn.Module, reason: str, remedy: str) -> None:
    _observe.note("generate", None, reason)
    if _backend.current() == "auto" and any(tensor.is_cuda for tensor in model.parameters()):
        warn_slower("generate runs the model's own loop", reason, remedy)


def _in_place_of_generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `optimize` makes of `model.generate`. It takes all that the model's own does."""
    options = dict(zip(("inputs", *_BY_POSITION), args, strict=False))
    is_usual = len(options) == len(args) and not options.keys() & kwargs.keys()
    is_on_gpu = model.device.type == "cuda" or _backend.current() == "reference"
    if is_usual and is_on_gpu and not (is_in_own_loop.get() or torch.compiler.is_compiling()):
        options |= kwargs
        inputs = options.pop("inputs", None)
        try:
            input_ids = options.pop("input_ids", None) if inputs is None else inputs
            return _generate(model, input_ids, None, options)
        except Unsupported as unsupported:
            remedy = "Pass generate=False to optimize, to be spared this warning."
            _note_own_loop(model, str(unsupported), unsupported.remedy or remedy)
    return type(model).generate(model, *args, **kwargs)


def language_model_in(model: nn.Module) -> Any:
    if not any(type(module).__module__.startswith("transformers.") for module in model.modules()):
        raise Unsupported("the model is not one of transformers")
    if reason := release_refusal("transformers"):
        raise Unsupported(reason, "Install transformers 5.")
    from ._model import language_model_of

    return language_model_of(model)


def _runner_for(model: Any) -> Any:
    """Without our kernels, the model's own loop is the faster."""
    from ._model import kernel_refusal
    from ._runner import Runner

    runner = Runner(model)
    kind = runner.device.type
    is_reference = _backend.current() == "reference" and kind in ("cpu", "cuda")
    if not (runner.has_kernels or is_reference):
        raise Unsupported(str(kernel_refusal(runner.device)))
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != runner.dtype:
        raise Unsupported("autocast is on, with another dtype than the model's", "Turn it off.")
    return runner


def _cost_of_own_loop(model: nn.Module) -> str | None:
    """What in a model that can generate keeps our loop from running, whatever the options."""
    if not getattr(model, "can_generate", lambda: False)():
        return None
    try:
        inner = language_model_in(model)
        with torch.no_grad():
            _runner_for(inner).survey()
    except Unsupported as unsupported:
        return f"`generate` runs the model's own loop: {unsupported}."
    return None


def _generate(
    model: nn.Module,
    input_ids: Tensor | None,
    seed: int | None,
    options: dict[str, Any],
    kv_dtype: torch.dtype | None = None,
) -> Tensor:
    model = language_model_in(model)
    from . import _drafts, _session
    from ._loop import decoding_on

    runner, options = _runner_for(model), dict(options)
    assistant = options.pop("assistant_model", None)
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(session_of(model, _session.Session).turn())
        stack.enter_context(decoding_on(runner.device))
        call = session.reader.read(model, input_ids, options)
        loop = session.loop_for(len(call.lengths), kv_dtype)
        loop.inspect(runner)
        _session.check_call(loop, runner, call)
        drafter: _drafts.Drafter | None = None
        if call.most_drafts is not None:
            drafter = _drafts.NgramDrafter(call.most_drafts)
        elif assistant is not None:
            if options.get("assistant_tokenizer") is not None:
                raise Unsupported("the assistant has a tokenizer of its own")
            draft = _runner_for(assistant := language_model_in(assistant))
            _drafts.check_vocabularies(runner, draft)
            own = stack.enter_context(session_of(assistant, _session.Session).turn())
            drafter = _drafts.ModelDrafter(own.loop_for(len(call.lengths), None), draft)
            stack.callback(drafter.forget)
        if drafter is not None:
            drafter.warn_if_idle(loop)
        if seed is None and call.settings.rule.temperature > 0:
            # From the CPU's generator, which another thread's capture does not hold.
            seed = int(torch.randint(2**62, (), device="cpu"))
        streamer = options.get("streamer")
        tokens = _session.run_call(loop, runner, call, (seed or 0) % 2**63, drafter, streamer)
    assert input_ids is not None
    return tokens.to(input_ids.device)


METHODS["generate"] = _in_place_of_generate
RELEASES.append(forget_session)
COSTS.append(_cost_of_own_loop)
