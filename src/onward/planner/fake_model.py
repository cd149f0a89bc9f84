"""The objects that `recipe` builds, on tensors without memory, and with one block standing for all of its kind."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onward import compat
from onward.distributed.world import World
from onward.engine import rng
from onward.models.accelerator import accelerator_of, meta_standing_for
from onward.models.fast.head import CPU_BLOCK_WORDS
from onward.models.fast.scorer import FastLanguageModel
from onward.models.freezing import freeze
from onward.models.loading import ModelSpec, quiet_transformers, transformer_blocks
from onward.models.scores import Scorer
from onward.planner.batch_shapes import MicroBatchShape
from onward.planner.fake_kernels import size_as_compiled
from onward.planner.recurrent import size_as_fla
from onward.planner.sharing import SharedShape
from onward.recipe.build import adapt, frozen_dtype, make_train_state
from onward.recipe.frozen_model import frozen_scorer
from onward.recipe.inputs import Inputs
from onward.recipe.runtime_config import RuntimeConfig

# Tracing a CPU's narrow blocks of the vocabulary takes seconds. A large model gets wider ones, with a logit for this
# many parameters: they overstate the loss by about 0.3% of the weights' bytes.
_WEIGHTS_PER_LOGIT = 2000


class _Alone(World):
    """A world of one within a job of several ranks, of which only the first plans."""

    def __init__(self) -> None:
        self.rank, self.size, self._host = 0, 1, None


class _Skipped(nn.Module):
    """Takes a block's place, so that the others keep their positions, and with them their masks and windows."""

    def __init__(self, block: nn.Module, last_output: list[Any]) -> None:
        super().__init__()
        self._others = (block, last_output)  # in a tuple, the block is not a submodule

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_others"][0], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._others[1][0]


class _FusedAttention(TorchFunctionMode):
    """On the meta device torch takes the quadratic form. CUDA's fused kernels keep what the CPU's does."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not functional.scaled_dot_product_attention:
            return function(*args, **kwargs)
        given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
        query, mask = given["query"], given.get("attn_mask")
        return compat.cpu_flash_attention(
            query, given["key"], given["value"], attn_mask=None if mask is None else mask.to(query.dtype)
        )[0]


def stands_for(model: Any) -> list[int]:
    """For each block, the one that is run in its place. The first and the last are unlike all others."""
    blocks = transformer_blocks(model)
    types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    first_of: dict[Any, int] = {}

    def kind(place: int) -> Any:
        shapes = tuple((name, weight.shape, weight.requires_grad) for name, weight in blocks[place].named_parameters())
        # Such as whether the block keeps its keys for later ones.
        switches = tuple(
            value for one in blocks[place].modules() for value in vars(one).values() if type(value) is bool
        )
        return place if place in (0, len(blocks) - 1) else (shapes, switches, tuple(types[place : place + 1]))

    return [first_of.setdefault(kind(place), place) for place in range(len(blocks))]


class FakeModel:
    """Unsharded, unquantized and with nothing recomputed: the estimator adds those by arithmetic."""

    def __init__(self, inputs: Inputs, choices: RuntimeConfig) -> None:
        settings = inputs.settings.model_copy(update={"load_in_4bit": False, "directions": 1})
        is_compiled_on_cuda = choices.compile and choices.device == "cuda"
        choices = dataclasses.replace(choices, compile=False, parallel="single", recomputed_blocks=0)
        # Fake CUDA tensors abort a build without CUDA. On the meta device, code takes its branches for "not a CPU".
        self.device = torch.device("cpu" if choices.device == "cpu" else "meta")
        self.accelerator, self.is_deterministic = accelerator_of(torch.device(choices.device)), choices.deterministic
        self._mode = compat.FakeTensorMode(allow_non_fake_inputs=True)
        with quiet_transformers():
            self.model = inputs.model_spec.skeleton(frozen_dtype(settings, choices))
        logits = sum(weight.numel() for weight in self.model.parameters()) // _WEIGHTS_PER_LOGIT
        block_words = max(CPU_BLOCK_WORDS, logits // choices.loss_chunk_tokens)
        task = type(inputs.task)(settings)
        if inputs.frozen and not task.stores_reference:
            task.frozen = self._frozen(inputs.frozen.model_spec, choices)
        frozen_weights = freeze(self.model, settings.freeze)
        self.stands_for = stands_for(self.model)
        every = transformer_blocks(self.model)
        self.blocks = {place: every[place] for place in sorted(set(self.stands_for))}
        with _only(self.model, every, self.blocks):
            earlier = inputs.model_spec.adapter and inputs.model_spec.adapter.in_every_block()
            # Adapters are added while the tensors are on the meta device, since `Module.to` fails on fake ones.
            with rng.preserved(host_only=True), quiet_transformers(), torch.device("meta"):
                named, objective = adapt(
                    self.model,
                    [],
                    task,
                    choices,
                    earlier=earlier,
                    token_rows=inputs.model_spec.token_rows,
                    frozen=frozen_weights,
                )
            if is_compiled_on_cuda and isinstance(objective.scorer, FastLanguageModel):
                size_as_compiled(objective.scorer)
            size_as_fla(objective.scorer)
            with self.running():
                _make_fake(self.model, self.device)
                self.train_state = make_train_state(named, objective, [], choices, _Alone())
                if settings.gradient_method == "bp":
                    self.train_state.weights.open_gradients()
        if isinstance(scorer := objective.scorer, FastLanguageModel):
            scorer.head = dataclasses.replace(scorer.head, cpu_block_words=block_words)

    def _frozen(self, model_spec: ModelSpec, choices: RuntimeConfig) -> Scorer:
        with quiet_transformers():
            model = model_spec.skeleton(choices.dtype)
        every = transformer_blocks(model)
        with _only(model, every, {place: every[place] for place in sorted(set(stands_for(model)))}):
            scorer = frozen_scorer(model, choices)
            size_as_fla(scorer)
            with self.running():
                _make_fake(model, self.device)
        return scorer

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        log = compat.fake_tensor_logger  # it prints the errors that it raises
        with contextlib.ExitStack() as exits:
            exits.callback(setattr, log, "disabled", log.disabled)
            log.disabled = True
            for context in (
                rng.preserved(host_only=True),
                quiet_transformers(),
                torch.enable_grad(),
                meta_standing_for(self.accelerator),
                self._mode,
            ):
                exits.enter_context(context)
            if self.accelerator.kind == "cuda":
                exits.enter_context(_FusedAttention())
            yield

    def batch(self, shape: MicroBatchShape) -> Any:
        objective = self.train_state.objective
        batch = objective.collate(objective.task.made_up(shape.lengths, shape.supervised))
        if isinstance(shape, SharedShape) and isinstance(objective.scorer, FastLanguageModel):
            batch = shape.made_up(batch, objective.scorer.prefix_gradients)
        return batch.to(self.device)


@contextlib.contextmanager
def _only(model: Any, every: list[nn.Module], kept: dict[int, nn.Module]) -> Iterator[None]:
    """Within it, the model has just these blocks. After it, the others' places are filled again."""
    holder = next((m for m in model.modules() if isinstance(m, nn.ModuleList) and list(m) == every), nn.ModuleList())
    del holder[:]
    holder.extend(kept.values())
    yield
    last_output: list[Any] = [None]
    del holder[:]
    holder.extend(kept[place] if place in kept else _Skipped(block, last_output) for place, block in enumerate(every))
    for block in kept.values():
        block.register_forward_hook(lambda module, args, output: last_output.__setitem__(0, output))
    if kept:
        every[-1].register_forward_hook(lambda *_: last_output.__setitem__(0, None))


def _make_fake(model: nn.Module, device: torch.device) -> None:
    """`to_empty` would untie the weights."""
    fakes: dict[torch.Tensor, torch.Tensor] = {}
    own: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
    for module in model.modules():
        for name, tensor in (*module.named_parameters(**own), *module.named_buffers(**own)):
            if tensor not in fakes:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                fakes[tensor] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
            setattr(module, name, fakes[tensor])
