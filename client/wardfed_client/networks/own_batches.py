"""How a factory's examples become a batch, and which of its entries go where."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils import data as loading

from wardfed_client.data.examples.form import Indices
from wardfed_client.networks.network import Batch
from wardfed_common.errors import WardfedError

Parts = Mapping[str, Any]
Key = str | int
"""An entry's name in a dictionary, or its place in a tuple."""
Entries = Mapping[Key, Any]

_TARGETS = ("label", "labels", "target", "targets", "y")
_IMAGE = "image"  # MONAI's name for what the model takes


@dataclass(frozen=True)
class Layout:
    inputs: tuple[Key, ...]
    keywords: tuple[str, ...]
    """The model's names for the inputs; none where it takes them in order."""
    target: Key | None
    target_keyword: str
    """Where the model takes the target too, and computes its own loss."""

    def batch(self, entries: Entries) -> Batch:
        needed = (*self.inputs, *[self.target] * (self.target is not None))
        if absent := [key for key in needed if key not in entries]:
            raise WardfedError(f"model.factory: a batch has {_keys(entries)}, and no {absent[0]!r}")
        target = None if self.target is None else entries[self.target]
        return *(entries[key] for key in self.inputs), target

    def call(self, module: Callable[..., Any], batch: Batch) -> Any:
        *inputs, target = batch
        own = {self.target_keyword: target} if self.target_keyword and target is not None else {}
        if self.keywords:
            return module(**dict(zip(self.keywords, inputs, strict=True)), **own)
        return module(*inputs, **own)

    def __str__(self) -> str:
        entries = [f"batch[{key!r}]" for key in self.inputs]
        named = [f"{name}={entry}" for name, entry in zip(self.keywords, entries, strict=False)]
        target = "nothing" if self.target is None else f"batch[{self.target!r}]"
        return f"model({', '.join(named or entries)}), with {target} as the target"


def entries_of(
    examples: Any, collate: Callable[[Any], Any] | None, indices: Indices, all_crops: bool
) -> Entries:
    """An example may be a list of crops. Only training takes all, so that it is scored once."""
    collate = collate or loading.default_collate
    chosen = [examples[index] for index in indices.tolist()]
    if are_crops(chosen[0]) and is_from_library(collate):
        chosen = [crop for crops in chosen for crop in crops[: None if all_crops else 1]]
    try:
        batch = collate(chosen)
    except (RuntimeError, TypeError) as error:
        raise WardfedError(
            f"model.factory: its examples do not go into one batch: {error}. If they differ in "
            "size, use a batch_size of 1, or a DataLoader whose collate_fn pads them"
        ) from None
    if isinstance(batch, Tensor):
        return {0: batch}
    if not isinstance(batch, Mapping | list | tuple):
        raise WardfedError(
            "model.factory: each example must be a dictionary, or a tuple of tensors or numbers: "
            "the model's inputs, and last the target"
        )
    return batch if isinstance(batch, Mapping) else dict(enumerate(batch))


def are_crops(example: Any) -> bool:
    return isinstance(example, list) and all(isinstance(each, Mapping) for each in example)


def is_from_library(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(("torch.", "monai."))


def layout_of(parts: Parts, entries: Entries, needs_target: bool) -> Layout:
    """What the factory does not state follows from the batch's names and the model's signature."""
    signature, has_own_loss = _signature(parts["model"]), "loss" not in parts
    is_tuple = all(isinstance(key, int) for key in entries)
    if is_tuple and has_own_loss and needs_target:
        raise WardfedError(
            "model.factory: what it returns has no `loss`. Only a model that takes its batches as "
            "dictionaries can compute its own"
        )
    usual: list[Key] = [len(entries) - 1] if is_tuple else [k for k in _TARGETS if k in entries]
    if is_tuple and len(entries) == 1 and not needs_target:
        usual = []
    elif "target" in parts:
        usual = [parts["target"]] * (needs_target or parts["target"] in entries)
    if len(usual) > 1 or (needs_target and not usual and not has_own_loss):
        raise WardfedError(
            f"model.factory: a batch has {_keys(entries)}. Say which is the target, as in "
            f'"target": {[*entries][-1]!r}'
        )
    target = usual[0] if usual else None
    rest = {key: value for key, value in entries.items() if key != target}
    given = parts["inputs"] if "inputs" in parts else _inputs(rest, signature, is_tuple)
    if isinstance(given, Mapping):
        inputs, keywords = (*given.values(),), (*given,)
    else:
        inputs, keywords = (*given,) if isinstance(given, list | tuple) else (given,), ()
    keyword = str(target) if target in signature.parameters else "labels"
    layout = Layout(inputs, keywords, target, keyword * (has_own_loss and needs_target))
    try:
        layout.call(signature.bind, layout.batch(entries))
    except TypeError as error:
        raise WardfedError(
            f"model.factory: a batch has {_keys(entries)}, and wardfed would call {layout}: "
            f'{error}. Name the model\'s entries in "inputs"' + ', or give a "loss"' * has_own_loss
        ) from None
    return layout


def _inputs(
    entries: Entries, signature: inspect.Signature, is_tuple: bool
) -> Sequence[Key] | Mapping[Key, Key]:
    tensors = [key for key, value in entries.items() if isinstance(value, Tensor)]
    if is_tuple:
        if not entries or len(tensors) < len(entries):
            raise WardfedError(
                "model.factory: each example must be a tuple of tensors or numbers: the model's "
                'inputs, and last the target. Or else give their places in "inputs" and "target"'
            )
        return tensors
    named = [key for key in entries if key in signature.parameters]
    if not named and _IMAGE in entries:
        return [_IMAGE]
    if any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        return {key: key for key in (*named, *tensors)}
    return {key: key for key in named} or tensors * (len(tensors) == 1)


def _signature(module: nn.Module) -> inspect.Signature:
    try:
        return inspect.signature(module.forward)
    except ValueError:  # a compiled one may have none
        return inspect.signature(lambda *_, **__: None)


def scores_of(key: Key | None, outputs: Any) -> Any:
    """Of a dictionary or an object, `logits` unless the factory names another."""
    found = _entry(outputs, "logits" if key is None else key)
    if found is None and key is not None:
        raise WardfedError(f"model.factory: `output` is {key!r}, which the model does not give")
    return outputs if found is None else found


def own_loss(outputs: Any, _: Any) -> Tensor:
    if isinstance(outputs, Tensor):
        loss = outputs
    elif (loss := _entry(outputs, "loss")) is None:
        loss = _entry(outputs, 0)
    if not isinstance(loss, Tensor) or loss.ndim:
        raise WardfedError(
            "model.factory: what it returns has no `loss`, and the model gives none of its own. "
            'Return {"model": ..., "data": ..., "loss": ...}'
        )
    return loss


def _entry(outputs: Any, key: Key) -> Any:
    if isinstance(outputs, Mapping):
        return outputs.get(key)
    if isinstance(key, int):
        return outputs[key] if isinstance(outputs, list | tuple) and key < len(outputs) else None
    return getattr(outputs, key, None)


def _keys(entries: Entries) -> str:
    return ", ".join(map(repr, entries))
