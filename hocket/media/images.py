"""Decodes an image, and has transformers' processor make a tower's input of it."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image as Pillow
from PIL import ImageOps, UnidentifiedImageError

from hocket.media.messages import MAX_PIXELS, BadFileError, Image
from hocket.runtime.messages import EncoderInput

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow runs other programs for some.
# The shard does these, so that pixels travel as bytes. One image's tiles need no padding.
_LEFT_OUT = {"do_rescale": False, "do_normalize": False}
_CHANNELS = 3

# It refuses twice this, wherever it learns of a size: a GIF's frame is filled as the file opens.
Pillow.MAX_IMAGE_PIXELS = MAX_PIXELS // 2


class Processor:
    def __init__(self, folder: Path, options: str) -> None:
        """`options` is `mm_processor_kwargs` in JSON."""
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self._token = config.image_token_id
        self._patch_size = config.vision_config.patch_size
        self._processor = _without_video(config).from_pretrained(folder, trust_remote_code=False)
        self._options = json.loads(options)
        images = self._processor.image_processor
        if unknown := self._options.keys() - images.valid_kwargs.__annotations__.keys():
            raise ValueError(f"{type(images).__name__} has no option {min(unknown)!r}")
        self._levels = _levels(lambda name: self._options.get(name, getattr(images, name)))

    def __call__(self, data: bytes) -> Image:
        processor = self._processor
        image = _load(data)
        try:
            made = processor(
                images=[[image]],
                text=[processor.image_token],
                add_special_tokens=False,
                return_text_replacement_offsets=True,
                **self._options | _LEFT_OUT,
            )
        except Exception as error:  # transformers raises every kind.
            raise BadFileError(f"the model's processor refuses the image: {error}") from None
        ((replaced,),) = made["text_replacement_offsets"]
        rows = list(made["input_ids"][0]).count(self._token)
        pixels = np.asarray(made["pixel_values"]).astype(np.uint8)
        if "image_grid_thw" in made:
            _, height, width = made["image_grid_thw"][0] // processor.image_processor.merge_size
            inputs = [self._input(pixels, rows, len(pixels), (int(height), int(width)))]
        else:
            tiles = pixels.reshape(-1, *pixels.shape[-3:])
            patches = tiles[0, 0].size // self._patch_size**2
            inputs = [self._input(tile, rows // len(tiles), patches, (0, 0)) for tile in tiles]
        return Image(processor.image_token, replaced["replacement"], self._token, inputs)

    def _input(
        self, pixels: np.ndarray, rows: int, work: int, grid: tuple[int, int]
    ) -> EncoderInput:
        data = pixels.tobytes()
        digest = hashlib.sha256(repr((pixels.shape, grid)).encode())
        digest.update(data)
        return EncoderInput(0, rows, digest.digest(), data, pixels.shape, self._levels, grid, work)


def _load(data: bytes) -> Pillow.Image:
    """As transformers' `load_image` does."""
    try:
        image = Pillow.open(io.BytesIO(data), formats=_FORMATS)
        return ImageOps.exif_transpose(image).convert("RGB")
    except Pillow.DecompressionBombError:
        raise BadFileError(f"the image has more than {MAX_PIXELS} pixels") from None
    except UnidentifiedImageError:
        raise BadFileError(f"the file is not an image in {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise every kind.
        raise BadFileError(f"the image is damaged: {error}") from None


def _without_video(config: Any) -> Any:
    """The processor's class, less its part for video, which would need torchvision."""
    # SmolVLM 2's class differs from this only in video.
    is_smol = config.model_type == "smolvlm"
    whole = (
        transformers.Idefics3Processor if is_smol else transformers.PROCESSOR_MAPPING[type(config)]
    )
    parts = classmethod(lambda _: ["image_processor", "tokenizer"])
    return type(whole.__name__, (whole,), {"get_attributes": parts})


def _levels(setting: Any) -> tuple[tuple[float, float], ...]:
    """The processor's rescaling and normalising, as a factor and a shift for each channel."""
    factor = setting("rescale_factor") if setting("do_rescale") else 1
    normalises = setting("do_normalize")
    means = np.broadcast_to(setting("image_mean") if normalises else 0, _CHANNELS)
    deviations = np.broadcast_to(setting("image_std") if normalises else 1, _CHANNELS)
    pairs = zip((factor / deviations).tolist(), (-means / deviations).tolist(), strict=True)
    return tuple(pairs)
