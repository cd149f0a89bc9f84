"""What the user is told of the parts of the model that train, and of those that do not."""

from collections.abc import Iterable
from typing import Any

from onward.console import counted
from onward.models.lora import adapted_experts, adapted_layers
from onward.models.wrappers import left_out_towers
from onward.settings.schema import Settings


def notes(model: Any, settings: Settings) -> list[str]:
    found = [_adapters(model, settings) if settings.lora_rank else _parameters(model, settings)]
    if towers := left_out_towers(model):
        found.append(f"text does not reach {_last_parts(towers)}, whose weights stay in the model's files")
    if settings.load_in_4bit:
        experts = [weight for weight in model.parameters() if weight.dim() == 3 and not weight.requires_grad]
        if any(type(module).__name__.endswith("Experts") for module in model.modules()) and experts:
            count = sum(weight.numel() for weight in experts)
            found.append(f"load_in_4bit does not reach the fused experts, whose {count:,} parameters stay unquantized")
    return found


def _parameters(model: Any, settings: Settings) -> str:
    if not (frozen := sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)):
        return "every parameter"
    reason = f" (freeze: {', '.join(settings.freeze)})" if settings.freeze else ""
    return f"every parameter but {frozen:,} frozen ones{reason}"


def _adapters(model: Any, settings: Settings) -> str:
    layers, experts, places = adapted_layers(model), adapted_experts(model), []
    if layers:
        places.append(f"{_last_parts(layers)} ({counted(len(layers), 'layer')})")
    if experts:
        names = _last_parts(module.parameter_name for module in experts)
        places.append(f"the experts' {names}{', which take no dropout' if settings.lora_dropout else ''}")
    whole = [name for name, module in model.named_modules() if "modules_to_save" in dict(module.named_children())]
    return f"adapters on {' and on '.join(places)}" + (f"; all of {_last_parts(whole)}" if whole else "")


def _last_parts(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
