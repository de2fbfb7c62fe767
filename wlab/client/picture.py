"""A sample's PNG as something that Rich can draw."""

import io

from PIL import Image
from rich.console import RenderableType
from rich.text import Text
from rich_pixels import Pixels

_SHADES = " .:-=+*#%@"


def picture(png: bytes, width: int, height: int, *, colour: bool = True) -> RenderableType:
    """At most `width` by `height` pixels, two to a character cell. Without colour, it is drawn in shades of text."""
    try:
        image = Image.open(io.BytesIO(png)).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        return Text(f"(the image cannot be read: {error})")
    scale = min(width / image.width, height / image.height)
    resample = Image.Resampling.BOX
    if scale >= 1:
        scale = int(scale)
        resample = Image.Resampling.NEAREST
    columns = max(1, int(image.width * scale))
    lines = max(1, int(image.height * scale) // 2)
    if colour:
        pixels: RenderableType = Pixels.from_image(image.resize((columns, 2 * lines), resample))
        return pixels
    grey = image.convert("L").resize((columns, lines), resample).tobytes()
    shades = "".join(_SHADES[value * len(_SHADES) // 256] for value in grey)
    return Text("\n".join(shades[start : start + columns] for start in range(0, len(shades), columns)), no_wrap=True)
