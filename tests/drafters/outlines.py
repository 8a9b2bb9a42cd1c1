"""Opening and converting drafters without a tokenizer or a backend."""

from magnitude.catalog.resolve import open_checkpoint
from magnitude.interfaces.registry import installed
from magnitude.loader.model_spec import ModelSpec
from magnitude.loader.options import EngineOptions


def outline(target, draft="auto", quantize="none"):
    """`target` may be a path."""
    opened = target if hasattr(target, "tensors") else open_checkpoint(target)
    return ModelSpec(opened, EngineOptions(draft=str(draft), quantize=quantize), installed())


def with_mask(token):
    """For `convert`, which leaves out the vocabulary, and with it a drafter's mask."""

    def prepare(conversion):
        initialize = conversion.ModelBase.__init__

        def and_add_it(self, *args, **kwargs):
            initialize(self, *args, **kwargs)
            self.gguf_writer.add_mask_token_id(token)

        conversion.ModelBase.__init__ = and_add_it

    return prepare
