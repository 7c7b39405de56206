"""A causal language model and its tokenizer, from files that are not trusted."""

import json
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from safetensors import safe_open
from tokenizers import Tokenizer

from collabopt._util.phases import advance
from collabopt.errors import ConfigError
from collabopt.tasks.base import Files
from collabopt.tasks.data.chats import Chat, ChatTemplate
from collabopt.tasks.data.documents import Encoded, Prose
from collabopt.tasks.model_files import CONFIG, INDEX, TOKENIZER, harmless, marks_in, read_json, template_in

MAX_LAYERS = 1024
MAX_SIZE = 1 << 24
MAX_FRESH = 4 * 10**9
_PIECE = 1 << 16
MAX_CHAT = 1 << 20
"""Characters, far beyond any context."""


def load_config(files: Files, name: str) -> Any:
    settings = harmless(read_json(files[CONFIG], name))
    kind = settings.get("model_type")
    known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    if not known or transformers.CONFIG_MAPPING[kind] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ConfigError(
            f"{name} is of type {str(kind)[:64]!r}, which is not a causal language model in transformers "
            f"{transformers.__version__}. A repository's own code is never run."
        )
    if "quantization_config" in settings:
        raise ConfigError(f"{name} is quantized. Name the model that it was made from.")
    _check_plain(settings, name)
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(settings)
    except Exception as error:
        raise ConfigError(f"The {CONFIG} of {name} cannot be used: {error!r}") from error


def _check_plain(settings: dict[str, Any], name: str) -> None:
    """Layers are built one by one before anything can be measured, and a nested model may fetch its own."""
    for key, value in settings.items():
        if isinstance(value, dict):
            if value.get("model_type"):
                raise ConfigError(f"{name} holds another model, in {key[:64]!r}. Name a text-only model.")
            _check_plain(value, name)
        elif isinstance(value, int) and not re.search("theta|base|limit|seed", key):
            counts = re.search("(^|_)(layers?|blocks|experts)$", key)
            if value > (MAX_LAYERS if counts else MAX_SIZE):
                raise ConfigError(f"The {CONFIG} of {name} sets {key[:64]!r} to {value}, which is too large.")


def load_model(files: Files, name: str, dtype: torch.dtype) -> Any:
    """Through a folder that holds only what has been checked, for transformers to act on."""
    config = load_config(files, name)
    weights = {file: path for file, path in files.items() if file.endswith(".safetensors")}
    try:
        _check_size(config, weights.values(), name)
        with tempfile.TemporaryDirectory(prefix="collabopt-model-") as folder:
            for file, path in weights.items():
                Path(folder, file).symlink_to(path.absolute())
            config.to_json_file(Path(folder, CONFIG))
            if INDEX in files:
                index = {"metadata": {}, "weight_map": read_json(files[INDEX], name)["weight_map"]}
                Path(folder, INDEX).write_text(json.dumps(index))
            model, loading = _class_of(config).from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                use_safetensors=True,
                use_kernels=False,  # or on a GPU it would fetch compiled code from the hub, and run it
                local_files_only=True,
                output_loading_info=True,
            )
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"The model {name} cannot be loaded: {error!r}") from error
    if missing := sorted(loading["missing_keys"]):
        raise ConfigError(f"The weights of {name} lack {missing[0]}, so it is not a whole language model.")
    model.name_or_path = model.config.name_or_path = name
    return model


def outline_of(files: Files, name: str, dtype: torch.dtype) -> Any:
    """The model's form, with no memory behind it."""
    config = load_config(files, name)
    try:
        with torch.device("meta"):
            return _class_of(config)(config).to(dtype)
    except Exception as error:
        raise ConfigError(f"The model {name} cannot be built: {error!r}") from error


def fresh_model(files: Files, name: str) -> Any:
    """The architecture, with the first weights that transformers gives it."""
    outline = outline_of(files, name, torch.float32)
    if (size := sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))) > MAX_FRESH:
        raise ConfigError(f"{name} has {size:,} parameters, and from_scratch takes up to {MAX_FRESH:,}.")
    outline.config.dtype = torch.float32
    return type(outline)(outline.config)


def _class_of(config: Any) -> Any:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _check_size(config: Any, weights: Iterable[Path], name: str) -> None:
    """The files' size has been agreed to. A configuration must not ask for much more memory than that."""
    stored = 0
    for path in weights:
        with safe_open(path, "pt") as file:
            stored += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    with torch.device("meta"):
        outline = _class_of(config)(config)
    wanted = sum(parameter.numel() for parameter in outline.parameters())
    if wanted > 2 * stored or sum(buffer.numel() for buffer in outline.buffers()) > stored + (1 << 28):
        raise ConfigError(f"The {CONFIG} of {name} describes a far larger model than its weights hold.")


class ModelVocabulary:
    """The model's own tokenizer and chat template."""

    takes_chats = True

    def __init__(self, files: Files, config: Any, name: str, template: str | None) -> None:
        """`template` takes the place of the repository's."""
        path = files[TOKENIZER]
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower.
            raise ConfigError(f"The {TOKENIZER} of {name} cannot be used: {error!r}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        end = getattr(config, "eos_token_id", None)
        self._ending = end[:1] if isinstance(end, list) else [end] if isinstance(end, int) else []
        self.size = int(config.vocab_size)
        self._files = files
        self._name = name
        self._template = template

    def encode(self, documents: Iterable[Prose]) -> Any:
        pieces, parts = _pieces(documents), [numpy.empty(0, numpy.int32)]
        while some := list(islice(pieces, 64)):
            encoded = self._tokenizer.encode_batch_fast([text for text, _ in some], add_special_tokens=False)
            for encoding, (_, last) in zip(encoded, some, strict=True):
                parts.append(numpy.array(encoding.ids + self._ending * last, numpy.int32))
                advance(len(parts[-1]), "tokens")
        return self._checked(numpy.concatenate(parts))

    def encode_chats(self, chats: Sequence[Chat]) -> list[Encoded]:
        if (source := self._template or template_in(self._files, self._name)) is None:
            raise ConfigError(
                f"{chats[0].origin}: This record is a chat, and {self._name} has no chat template. Name a "
                "model that has one, or write one in model.chat_template. For a text, set data.column."
            )
        rendered = ChatTemplate(source, marks_in(self._files, self._name), self._name).render(chats)
        examples = []
        for chat, (text, answers) in zip(chats, rendered, strict=True):
            encoding = self._tokenizer.encode(text[:MAX_CHAT], add_special_tokens=False)
            advance(len(encoding), "tokens")
            starts, ends = numpy.array(encoding.offsets).reshape(-1, 2).T
            labelled = numpy.zeros(len(starts), bool)
            for start, end in answers:
                # A tokenizer may give a space no width.
                labelled |= (numpy.maximum(ends, starts + 1) > start) & (starts < end)
            examples.append(
                Encoded(chat.origin, self._checked(numpy.array(encoding.ids, numpy.int32)), labelled)
            )
        return examples

    def decode(self, ids: Any) -> str:
        return str(self._tokenizer.decode(ids.tolist(), skip_special_tokens=False))

    def _checked(self, tokens: Any) -> Any:
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self.size:
            raise ConfigError(f"The tokenizer of {self._name} gives tokens that its model does not have.")
        return tokens


def _pieces(documents: Iterable[Prose]) -> Iterator[tuple[str, bool]]:
    """Each with whether it ends its document. Tokenizing takes a hundred times the text's size in memory."""
    for document, ends, _ in documents:
        start = 0
        while len(document) - start > _PIECE:
            cut = document.rfind(" ", start + 1, start + _PIECE)
            cut = cut if cut > 0 else start + _PIECE
            yield document[start:cut], False
            start = cut
        yield document[start:], ends
