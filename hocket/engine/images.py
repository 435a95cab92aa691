"""Makes a prompt of a chat with images: their text, their places among its tokens, their pixels."""

from msgspec.structs import replace

from hocket.chat.messages import ImagePart
from hocket.engine.inputs import Inputs
from hocket.engine.jobs import MAX_MEDIA_BYTES
from hocket.media.decoder import Decoder
from hocket.media.messages import BadFileError, Image
from hocket.models.model import Vision
from hocket.runtime.errors import InvalidRequestError
from hocket.runtime.messages import EncoderInput, Layout


async def read_images(
    parts: list[ImagePart], media: Decoder, inputs: Inputs, cache_salt: str | None
) -> list[Image]:
    """No more is decoded once they cannot fit."""
    images: list[Image] = []
    async with media.turn():
        for part in parts:
            try:
                images.append(await media.image(part.url, cache_salt))
                _check_size(images, inputs, part.place)
            except BadFileError as error:
                raise InvalidRequestError(f"messages: {error} (in {part.place})") from None
    return images


def with_images(text: str, images: list[Image]) -> str:
    """Each placeholder gives way to its image's text."""
    placeholder = images[0].placeholder
    first, *rest = text.split(placeholder)
    if len(rest) < len(images):
        raise InvalidRequestError(
            f"messages: the model's chat template shows {len(rest)} of the {len(images)} images"
        )
    if len(rest) > len(images):
        raise InvalidRequestError(f"messages: beside images, a text may not hold {placeholder}")
    return first + "".join(image.text + after for image, after in zip(images, rest, strict=True))


def place_images(
    ids: list[int], images: list[Image], vision: Vision
) -> tuple[list[EncoderInput], Layout]:
    token = images[0].token
    unplaced = [each for image in images for each in image.inputs]
    if ids.count(token) != sum(each.rows for each in unplaced):
        raise InvalidRequestError(f"messages: beside images, a text may not hold the token {token}")
    inputs = []
    stop = 0
    for each in unplaced:
        start = ids.index(token, stop)
        stop = start + each.rows
        inputs.append(replace(each, start=start))
    spans = [(each.start, each.start + each.rows) for each in inputs if vision.span]
    grids = [(each.start, *each.grid) for each in inputs if vision.unit == "patches"]
    return inputs, Layout(spans, grids)


def _check_size(images: list[Image], inputs: Inputs, place: str) -> None:
    rows = sum(each.rows for image in images for each in image.inputs)
    if rows > inputs.max_tokens:
        raise inputs.too_long("messages", None, f"the images up to {place} take {rows} tokens")
    if sum(image.nbytes for image in images) > MAX_MEDIA_BYTES:
        raise BadFileError(f"the images may have {MAX_MEDIA_BYTES} bytes, once resized")
