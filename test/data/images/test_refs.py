"""Pictures come out as a viewer shows them, and broken ones are refused. numpy builds what is expected."""

import io
import pickle
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image

from torchrl_llm import ImageRef, load_prompts
from torchrl_llm.data.images import refs

NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 4), dtype=np.uint8)
RGB, GREY, ALPHA = NOISE[..., :3], NOISE[..., 0], NOISE[..., 3]


def saved(picture, kind="PNG", **options):
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def assert_shown(data, expected, within=0):
    """Both for a file's bytes, and for the Pillow image that a user has opened from them."""
    expected = np.stack([expected] * 3, -1) if expected.ndim == 2 else expected
    for given in (data, Image.open(io.BytesIO(data))):
        shown = ImageRef.of(given).open()
        assert (shown.mode, shown.size[::-1]) == ("RGB", expected.shape[:2])
        assert np.abs(np.asarray(shown) - expected.astype(float)).max() <= within


def on_white(colours, alpha):
    return colours * (alpha[..., None] / 255) + 255 - alpha[..., None]


# EXIF says on which sides of the picture the stored first row and first column belong.
STORED = {
    1: lambda upright: upright,  # top, left
    2: lambda upright: upright[:, ::-1],  # top, right
    3: lambda upright: upright[::-1, ::-1],  # bottom, right
    4: lambda upright: upright[::-1],  # bottom, left
    5: lambda upright: upright.swapaxes(0, 1),  # left, top
    6: lambda upright: upright[:, ::-1].swapaxes(0, 1),  # right, top
    7: lambda upright: upright[::-1, ::-1].swapaxes(0, 1),  # right, bottom
    8: lambda upright: upright[::-1].swapaxes(0, 1),  # left, bottom
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_is_set_upright(kind):
    upright = RGB[:2, :3].repeat(8, 0).repeat(8, 1)  # JPEG keeps its blocks of one colour.
    for orientation, store in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
        assert_shown(saved(store(upright), kind, exif=exif, **options), upright, 2 * (kind == "JPEG"))


def test_damaged_exif_data_are_passed_over():
    assert_shown(saved(RGB, exif=b"Exif\0\0not a TIFF header"), RGB)


def test_greys_of_one_eight_and_sixteen_bits():
    assert_shown(saved(GREY > 127), (GREY > 127) * 255)
    assert_shown(saved(GREY), GREY)
    deep = GREY.astype(np.uint16) * 256 + ALPHA
    for data in (saved(deep), saved(deep, "TIFF"), saved(deep.astype(">u2"), "TIFF")):
        assert_shown(data, deep / 65535 * 255, 0.5)
    clear = int(deep[0, 0])
    assert_shown(saved(deep, transparency=clear), np.where(deep == clear, 255, deep / 257), 0.5)


def test_palettes_with_and_without_transparency():
    colours, alphas, indices = RGB[0, :16], ALPHA[0, :16], GREY % 16
    picture = Image.fromarray(indices)
    picture.putpalette(colours.tobytes())
    for kind in ("PNG", "GIF"):
        assert_shown(saved(picture, kind), colours[indices])
        assert_shown(saved(picture, kind, transparency=3), on_white(colours[indices], (indices != 3) * 255))
    assert_shown(
        saved(picture, transparency=alphas.tobytes()), on_white(colours[indices], alphas[indices]), 1
    )


def test_what_is_transparent_is_on_white():
    assert_shown(saved(NOISE), on_white(RGB, ALPHA), 1)
    assert_shown(saved(NOISE, "WEBP", lossless=True), on_white(RGB, ALPHA), 1)
    assert_shown(saved(NOISE[..., ::3]), on_white(np.stack([GREY] * 3, -1), ALPHA), 1)
    is_clear = (RGB[0, 0] == RGB).all(-1)
    assert_shown(saved(RGB, transparency=tuple(RGB[0, 0].tolist())), on_white(RGB, ~is_clear * 255))


@pytest.mark.parametrize(("kind", "options"), [("TIFF", {}), ("JPEG", {"quality": 100})])
def test_cmyk_is_ink_on_white(kind, options):
    inks = NOISE[:2, :3].repeat(8, 0).repeat(8, 1)
    expected = 255 * (1 - inks[..., :3] / 255) * (1 - inks[..., 3:] / 255)
    assert_shown(saved(Image.frombytes("CMYK", (24, 16), inks.tobytes()), kind, **options), expected, 2)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_shows_its_first_frame(kind):
    later = [Image.fromarray(255 - GREY)]
    assert_shown(saved(GREY, kind, save_all=True, append_images=later, lossless=True), GREY)


def test_a_users_picture_is_left_as_it_is():
    (exif := Image.Exif())[0x0112] = 6
    picture = Image.open(io.BytesIO(saved(RGB, exif=exif)))
    assert ImageRef.of(picture).open().size == (24, 40)
    assert picture.getexif()[0x0112] == 6
    assert np.array_equal(picture, RGB)


@pytest.mark.parametrize("kind", ["JPEG", "progressive", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_file_that_is_cut_off_is_refused(kind):
    data = saved(RGB, "JPEG", progressive=True) if kind == "progressive" else saved(RGB, kind)
    for size in (0, 10, len(data) // 2, len(data) - 30):
        with pytest.raises(ValueError, match="damaged"), warnings.catch_warnings(action="ignore"):
            ImageRef.of(data[:size])


def test_a_lazily_opened_picture_that_is_cut_off_is_refused():
    with pytest.raises(ValueError, match="damaged or cut off"):
        ImageRef.of(Image.open(io.BytesIO(saved(RGB)[:-200])))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 12_000, 100_000])
def test_a_decompression_bomb_is_refused_by_its_header(side):
    data = saved(GREY)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(ValueError, match="80,000,000"):
        ImageRef.of(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_what_cannot_be_shown_is_refused(monkeypatch):
    floats = Image.fromarray(GREY.astype(np.float32) / 255)
    for given, cause in [
        (floats, "32-bit values"),
        (saved(floats, "TIFF"), "32-bit values"),
        (Image.new("RGB", (0, 3)), "0 x 3 pixels"),
        (b"<svg/>", "not an image in one of PNG"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ImageRef.of(given)
    with pytest.raises(TypeError, match="a Pillow image or the bytes"):
        ImageRef.of("a.png")
    monkeypatch.setattr(refs, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="over 100 bytes"):
        ImageRef.of(saved(RGB))


def test_a_file_that_changes_after_loading_is_noticed(tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := saved(RGB[:5]))
    image = load_prompts([{"prompt": "a", "image": path}])[0]["image"]
    sent = pickle.dumps(image._held())
    assert data not in pickle.dumps(image)
    path.write_bytes(saved(RGB[5:10]))
    with pytest.raises(ValueError, match=r"a\.png has changed since"):
        image.open()
    path.unlink()
    with pytest.raises(ValueError, match=r"a\.png had an image, but can no longer be read"):
        image.open()
    assert pickle.loads(sent).read() == data
