"""Runs a model's own processor on one image at a time.

A chat template writes one placeholder for an image. The processor swaps that for a run of tokens, and makes
the tensors that the model's tower takes. A `ProcessedImage` keeps the tokens, and has the tensors made again
when they are needed, since they are many times as large as the image's file.
"""

import copy
import hashlib
import json
import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.memory import SizedCache
from .refs import ImageRef
from .surroundings import AFTER, BEFORE, Surroundings

KEY_BITS, INDEX_BITS = 42, 20

_ATTRIBUTE = "_torchrl_llm_preprocessor"
_KEPT_BYTES = 1 << 29

_lock = threading.RLock()
_preprocessors: dict[str, "Preprocessor"] = {}
_by_key: "weakref.WeakValueDictionary[int, ProcessedImage]" = weakref.WeakValueDictionary()
_results: "SizedCache[tuple[str, ImageRef], Result]" = SizedCache(_KEPT_BYTES)


class ProcessedImage:
    """An image as one processor shows it to its model. A process has one object for each, made by `of`.

    Attributes:
        source: the image, whose bytes are in memory: its file may be gone before the rows are.
        ids: its tokens in a context, with the marks around and between its tiles.
        settings: JSON from which the processor can be loaded again.
        key: a number that no other of these has. It follows from the content, so all processes agree on it.
    """

    source: ImageRef
    ids: tuple[int, ...]
    settings: str
    key: int
    _identity: tuple[Any, ...]

    @classmethod
    def of(cls, source: ImageRef, ids: Sequence[int], settings: str) -> "ProcessedImage":
        if len(ids) >> INDEX_BITS:
            raise ValueError(f"an image takes {len(ids):,} tokens: lower images.max_pixels")
        identity = source.digest, _without_name(settings), tuple(ids)
        key = int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()) % (1 << KEY_BITS)
        with _lock:
            while (image := _by_key.get(key)) is not None and image._identity != identity:
                key = (key + 1) % (1 << KEY_BITS)
            if image is None:
                _by_key[key] = image = cls()
                image.source, image.ids, image.settings = source._held(), identity[2], settings
                image.key, image._identity = key, identity
        return image

    @staticmethod
    def with_key(key: int) -> "ProcessedImage":
        return _by_key[key]

    @property
    def preprocessor(self) -> "Preprocessor":
        """The one that made it or, in another process, an equal one."""
        with _lock:
            return _preprocessors.get(self._identity[1]) or _loaded(json.loads(self.settings))

    def result(self) -> "Result":
        """The processor's output for it, between one word and another."""
        if (result := self.preprocessor.run(self.source)).image is not self:
            raise ValueError(
                f"a row has {len(self.ids)} tokens for an image, and the processor now gives other ones: it "
                "was made with another processor, or another release of transformers"
            )
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.source, self.ids, self.settings)

    def __deepcopy__(self, memo: object) -> "ProcessedImage":
        return self

    def __repr__(self) -> str:
        return f"<image {self.source.digest} in {len(self.ids)} tokens>"


def _unpickled(source: ImageRef, ids: Sequence[int], settings: str) -> ProcessedImage:
    """A plain function, since cloudpickle would send a class method's code and this module's caches."""
    return ProcessedImage.of(source, ids, settings)


Placed = tuple[tuple[int, ProcessedImage], ...]
"""What a row has under `images`: for each image in its context, the index of its first token, and itself."""


class Result(NamedTuple):
    """What the processor makes of a short text with one image.

    Attributes:
        inputs: the keywords of the model's `forward`, for a batch of that one text.
        span: where the image's tokens are among its `input_ids`.
        before, after: text that the processor writes around them. It may share a token with a neighbour.
    """

    image: ProcessedImage
    inputs: Mapping[str, Any]
    span: slice
    before: str
    after: str


class Preprocessor:
    """A model's processor, and the settings with which it is called.

    Args:
        processor: from transformers.
        options: keywords of its image processor, such as `do_image_splitting`.
        shrink_to: an image with more pixels than this is scaled down first.
    """

    def __init__(
        self, processor: Any, options: Mapping[str, Any] | None = None, shrink_to: int | None = None
    ) -> None:
        self.processor, self.options, self.shrink_to = processor, dict(options or {}), shrink_to
        names = ("image_placeholder_token", "image_token")
        self.placeholder = str(next(filter(None, (getattr(processor, name, "") for name in names)), ""))
        if len(ids := self._tokenize(self.placeholder)) != 1:
            raise ValueError(f"{type(processor).__name__} has no token that stands for an image in a text")
        self.placeholder_id: int = ids[0]
        with _lock:
            self.surroundings = around = Surroundings.of(processor, self.placeholder)
        self.framed = around.opening + self.placeholder + around.closing
        added = processor.tokenizer.added_tokens_decoder
        self._marks = {*self._tokenize(self.framed), *(index for index, one in added.items() if one.special)}
        self._writes_after: dict[str, bool] = {}
        self._takes_several = False
        self.settings = json.dumps(
            {
                "name": processor.tokenizer.name_or_path,
                "kind": [type(processor).__name__, self.placeholder_id],
                "processor": {k: v for k, v in vars(processor).items() if isinstance(v, int | float)},
                "image_processor": json.loads(processor.image_processor.to_json_string()),
                "options": self.options,
                "shrink_to": shrink_to,
            },
            sort_keys=True,
        )
        self._identity = _without_name(self.settings)
        _preprocessors[self._identity] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Preprocessor, (self.processor, self.options, self.shrink_to)

    def __deepcopy__(self, memo: object) -> "Preprocessor":
        return self

    def picture(self, image: ImageRef) -> Any:
        """The Pillow image that the processor is given."""
        picture = image.open()
        if (scale := math.sqrt((self.shrink_to or math.inf) / (picture.width * picture.height))) >= 1:
            return picture
        return picture.resize([max(1, int(side * scale)) for side in picture.size])

    def call(self, text: str, images: Sequence[ImageRef]) -> dict[str, Any]:
        """The model's inputs for a text that has `framed` once for each image."""
        pictures = [self.picture(image) for image in images]
        with _lock:  # A tokenizer stores each call's options on itself.
            options = {"add_special_tokens": False, "return_tensors": "pt", **self.options}
            return dict(self.processor(text=[text], images=[pictures], **options))

    def run(self, image: ImageRef) -> Result:
        """Process an image. The latest results are kept."""
        if (result := _results.get(name := (self._identity, image))) is None:
            result = self._run(image)
            size = sum(getattr(one, "nbytes", 0) for one in result.inputs.values())
            _results.put(name, result, size + len(image.read()))
        return result

    def _run(self, image: ImageRef) -> Result:
        inputs, around = self.call(BEFORE + self.framed + AFTER, [image]), self.surroundings
        ids = inputs["input_ids"][0].tolist()
        marked = [index for index in range(len(around.first), len(ids)) if ids[index] in self._marks]
        marked = (marked[1:-1] if around.opening and not around.are_counted else marked) or [0]
        span = slice(marked[0], marked[-1] + 1)
        with _lock:
            before, after = map(self.processor.tokenizer.decode, (ids[: span.start], ids[span.stop :]))
        before = before.partition(BEFORE)[2].removeprefix(around.opening)
        after = after.rpartition(AFTER)[0].removesuffix(around.closing)
        processed = ProcessedImage.of(image, ids[span], self.settings)
        for gap in ("", " "):  # Some tokenizers decode a text without its first space.
            if self._ids((result := Result(processed, inputs, span, before, gap + after), AFTER)) == ids:
                return result
        raise ValueError(
            f"{type(self.processor).__name__} changes a text in more places than that of its image, so "
            "a conversation could not be continued token for token"
        )

    def before(self, image: ImageRef, following: str) -> Result:
        """The result for an image that this text follows. A processor may add a space only before a word."""
        result, letter = self.run(image), following[:1]
        bare = result._replace(after="")
        if result.after and letter not in self._writes_after:
            own = self.call(BEFORE + self.framed + letter, [image])["input_ids"][0].tolist()
            self._writes_after[letter] = own != self._ids((bare, letter))
        return result if self._writes_after.get(letter) else bare

    def check_several(self, images: Sequence[ImageRef]) -> None:
        """Refuse, at the first text with two images, a processor that writes them otherwise than alone."""
        if len(images := images[:2]) < 2 or self._takes_several:
            return
        together = self.call(BEFORE + self.framed * 2 + AFTER, images)["input_ids"][0].tolist()
        if together != self._ids((self.before(images[0], ""), ""), (self.run(images[1]), AFTER)):
            raise ValueError(
                f"{type(self.processor).__name__} writes an image differently when there are others, so an "
                "episode can have only one"
            )
        self._takes_several = True

    def _ids(self, *pieces: tuple[Result, str]) -> list[int]:
        """The ids that a chat would get for a word, and then these images with a text after each."""
        around, text = self.surroundings, BEFORE
        for one, following in pieces:
            text += around.opening + one.before + self.placeholder + one.after + around.closing + following
        return [*around.first, *self.expand(self._tokenize(text), 0, [one.image for one, _ in pieces])[0]]

    def expand(
        self, ids: Sequence[int], start: int, images: Sequence[ProcessedImage]
    ) -> tuple[tuple[int, ...], Placed]:
        """Swap each placeholder from `start` on for its image's tokens. Earlier ids stay as they are."""
        places = [index for index in range(start, len(ids)) if ids[index] == self.placeholder_id]
        if len(places) != len(images):
            raise ValueError(f"the text has {self.placeholder} {len(places)} times, for {len(images)} images")
        expanded, placed, done, margin = list[int](), [], 0, int(self.surroundings.are_counted)
        for place, image in zip(places, images, strict=True):
            if margin and list(ids[place - 1 : place + 2]) != self._tokenize(self.framed):
                raise ValueError(f"{type(self.processor).__name__} needs each image written as {self.framed}")
            expanded += ids[done : place - margin]
            placed.append((len(expanded), image))
            expanded, done = expanded + list(image.ids), place + 1 + margin
        return (*expanded, *ids[done:]), tuple(placed)

    def _tokenize(self, text: str) -> list[int]:
        with _lock:
            return self.processor.tokenizer.encode(text, add_special_tokens=False)


def _without_name(settings: str) -> str:
    """The settings without the model's name or path, which changes when its folder is moved."""
    return json.dumps(json.loads(settings) | {"name": None})


def _loaded(settings: Mapping[str, Any]) -> Preprocessor:
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(settings["name"], trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"a row's images need the processor of {settings['name']!r}, which did not load. Give that "
            "processor to an LLMEnv or a policy in this process first"
        ) from error
    vars(processor).update(settings["processor"])
    processor.image_processor = type(processor.image_processor).from_dict(settings["image_processor"])
    preprocessor = Preprocessor(processor, settings["options"], settings["shrink_to"])
    # Another release of transformers may spell the same settings differently.
    preprocessor.settings = json.dumps(settings)
    preprocessor._identity = _without_name(preprocessor.settings)
    return _preprocessors.setdefault(preprocessor._identity, preprocessor)


def tokenizer_of(given: Any) -> Any:
    """A tokenizer as it is. For a processor, a copy of its tokenizer, which has its chat template too."""
    if not isinstance(given, Preprocessor) and not hasattr(given, "image_processor"):
        return given
    preprocessor = given if isinstance(given, Preprocessor) else Preprocessor(copy.deepcopy(given))
    tokenizer = copy.deepcopy(preprocessor.processor.tokenizer)
    tokenizer.chat_template = preprocessor.processor.chat_template or tokenizer.chat_template
    vars(tokenizer)[_ATTRIBUTE] = preprocessor
    return tokenizer


def preprocessor_of(tokenizer: Any) -> Preprocessor | None:
    """The preprocessor of a tokenizer that `tokenizer_of` took from a processor, or else None."""
    return getattr(tokenizer, "__dict__", {}).get(_ATTRIBUTE)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Save it, with any processor that it was taken from, in the settings that it has now."""
    if (preprocessor := preprocessor_of(tokenizer)) is not None:
        preprocessor.processor.save_pretrained(folder)
        # The folder may have the first model's copy of this file, which other programs read.
        preprocessor.processor.image_processor.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
