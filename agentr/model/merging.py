"""Adding an adapter into a model's weights, without losing it to rounding.

bfloat16 keeps 8 bits of a weight. An update below about 1/500 of the weight, as most of RL's are, leaves it unchanged.

The loss is measured. Above 2% of the update, the `transformers` backend keeps the adapter beside the weights, which is
slower, while `export --format merged` and `vllm` on a CPU merge in float32. If `engine.dtype` is set, or `vllm` runs on
a GPU without LoRA, a warning gives the loss instead.

An adapter on `lm_head` or the embeddings of a model that ties the two is merged into an untied copy. These are refused:
DoRA, trained biases, `modules_to_save`, a `lora_alpha` that is missing or not above 0, and an adapter's two files in
the model's own folder.
"""

from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

TOLERATED_ERROR = 0.02  # of the update
_ROWS_TRIED = 64  # of each layer


class LowRankSum(nn.Module):
    """A layer and its unmerged update, for inference. Unlike PEFT's, it lets the layer be replaced by a faster one."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        name, dtype = layer.active_adapters[0], layer.base_layer.weight.dtype
        self.base = layer.base_layer
        self.down = nn.Buffer(layer.lora_A[name].weight.detach().T.to(dtype).contiguous())
        self.up = nn.Buffer((layer.lora_B[name].weight.detach().T * layer.scaling[name]).to(dtype).contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs.flatten(0, -2)
        output: Tensor = self.base(flat).addmm_(flat @ self.down, self.up)
        return output.view(*inputs.shape[:-1], -1)


def _plain_layers(adapted: Any) -> dict[str, Any]:
    return {
        name: layer
        for name, layer in adapted.get_base_model().named_modules()
        if type(layer) is LoraLinear and not layer.lora_variant and not any(layer.lora_bias.values())
    }


@torch.no_grad()
def merge_error(adapted: Any) -> float:
    """Measure the share of the adapter's update that a merge would round away.

    The rest of the rounding error points nowhere. It moves the output less than adding an unmerged update does.
    """
    lost = whole = 0.0
    for layer in _plain_layers(adapted).values():
        name, weight = layer.active_adapters[0], layer.base_layer.weight
        if layer.fan_in_fan_out:
            weight = weight.T
        weight = weight[:_ROWS_TRIED]
        update = layer.lora_B[name].weight[:_ROWS_TRIED].float() @ layer.lora_A[name].weight.float()
        update *= layer.scaling[name]
        made = (weight.float() + update).to(weight.dtype).float() - weight.float()
        lost += float(((update - made) * update).sum())
        whole += float(update.square().sum())
    return abs(lost) / whole if whole else 0.0


def merged(adapted: Any) -> Any:
    """Return the plain model, with the update in its weights."""
    model = adapted.get_base_model()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if any(isinstance(layer, BaseTunerLayer) for layer in (embedding, head)) and embedding.weight is head.weight:
        # The two share one matrix, so a merge into either would change both.
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload()


def for_sampling(adapted: Any) -> Any:
    """Return a model that computes what the trainer does: merged where that is faithful, since it is faster."""
    if merge_error(adapted) > TOLERATED_ERROR:
        model = adapted.get_base_model()
        for name, layer in _plain_layers(adapted).items():
            if layer is not model.get_output_embeddings():  # transformers reads its attributes
                model.set_submodule(name, LowRankSum(layer))
    return merged(adapted)
