"""A plan in charge of Hugging Face's Trainer."""

from lrplan._errors import require

require("transformers", extra="transformers")
require("torch", extra="transformers")

from lrplan.transformers._attach import attach  # noqa: E402

__all__ = ["attach"]
