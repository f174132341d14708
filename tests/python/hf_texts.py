"""Tiny models with a tokenizer of bytes, for the commands that read and write text."""

import tokenizers
import transformers

from hf_models import tiny

BOS, END, VOCABULARY = 256, 257, 258
SIZES = {"vocab_size": VOCABULARY, "pad_token_id": END, "bos_token_id": BOS, "eos_token_id": END}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
# As those of reasoning models do, it opens an answer with what the history then lacks.
REWRITING = TEMPLATE.replace("<s>assistant:", "<s>assistant:[think]")


def byte_tokenizer(template=None):
    """A token's id is its byte. A text starts with BOS."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<s>": BOS, "</s>": END}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.ByteFallback()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def saved(folder, model="llama", template=None, **changes):
    """`model` is one, or the kind of a tiny one."""
    model = tiny(model, **SIZES | changes) if isinstance(model, str) else model
    model.save_pretrained(folder)
    byte_tokenizer(template).save_pretrained(folder)
    return folder
