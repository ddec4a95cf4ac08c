"""A plugin that gives pydicom the kinds of JPEG that Pillow cannot decode, from imagecodecs.

Of pydicom's own plugins for them, one is under the GPL, and one ends the process on damaged bytes.
"""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
_FAST_JPEG_2000 = (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
_END = b"\xff\xd9"


def register() -> None:
    for syntax in (*_JPEG, *_JPEG_LS, *_FAST_JPEG_2000):
        get_decoder(syntax).add_plugin("wardfed", (__name__, "decode_frame"))


def is_available(syntax: str) -> bool:
    return True


def decode_frame(source: bytes, runner: DecodeRunner) -> bytes:
    if _END not in source[source.rfind(b"\xff\xda") + 1 :]:  # libjpeg would make up the rest
        raise ValueError("its pixels are cut short")
    # A damaged frame may claim any size, and gets no more room than this.
    out: Any = bytearray(2 * runner.rows * runner.columns * runner.samples_per_pixel)
    if runner.transfer_syntax in _JPEG:
        space = "RGB" if runner.samples_per_pixel > 1 else None  # alike, so pydicom converts them
        pixels = imagecodecs.jpeg8_decode(source, colorspace=space, outcolorspace=space, out=out)
    elif runner.transfer_syntax in _JPEG_LS:
        pixels = imagecodecs.jpegls_decode(source, out=out)
    else:
        pixels = imagecodecs.jpeg2k_decode(source, planar=False)
    if pixels.shape[:2] != (runner.rows, runner.columns):
        raise ValueError("its pixels are not of the size that its header gives")
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    runner.set_option("planar_configuration", 0)
    return bytes(pixels.tobytes())
