"""Stills whose tags say how to read them, which Pillow leaves to its caller."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.PngImagePlugin import Blend, Disposal

from latentprep.core.errors import Rejected
from latentprep.core.location import Location
from latentprep.media.probe import probe
from tests.media.test_pictures import save
from tests.media.test_video import assert_shows_cards, read
from tests.support.known_media import (
    CORNERS,
    card,
    cards,
    corners_of,
    ffmpeg,
    noise,
    numbers_on,
    write_video,
)

# Code points of ITU-T H.273, and zscale's names for them.
PRIMARIES = {9: "bt2020", 12: "smpte432"}
TAGGED_FORMATS = ["PNG", "AVIF", "HEIF"]
GREYS_HW = np.tile(np.arange(0, 256, 8), (8, 1))
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def converted(pixels, primaries):
    """Return the signal that shows sRGB pixels in another gamut, according to zscale."""
    convert = (
        "-vf format=gbrp,zscale=tin=iec61966-2-1:pin=bt709:min=gbr:rin=full:m=gbr:r=full"
        f":t=iec61966-2-1:p={PRIMARIES[primaries]},format=gbrp"
    )
    raw = "-f rawvideo -pix_fmt rgb24"
    data = ffmpeg(raw, "-s 96x64 -i -", convert, raw, "-", stdin=pixels.tobytes())
    return np.frombuffer(data, np.uint8).reshape(64, 96, 3)


def save_tagged(path, signal, format_, primaries, transfer, **options):
    if format_ == "HEIF":
        tags = {"color_primaries": primaries, "transfer_characteristics": transfer}
        return save(path, signal, format_, quality=-1, chroma=444, **tags)
    data = save(path, signal, format_, quality=100, subsampling="4:4:4", **options).read_bytes()
    if format_ == "PNG":
        chunk = b"cICP" + bytes([primaries, transfer, 0, 1])
        data = data[:33] + struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk)) + data[33:]
    else:
        start = data.index(b"nclx") + 4
        data = data[:start] + struct.pack(">HH", primaries, transfer) + data[start + 4 :]
    path.write_bytes(data)
    return path


def write_tiff(path, data, tags, signature=b""):
    """Write one strip of 32x8 grey pixels. `tags` are added to the usual ones, or replace them."""
    usual = {256: 32, 257: 8, 258: 8, 259: 1, 262: 1, 273: 16, 277: 1, 278: 8, 279: len(data)}
    given = [(tag, value) for tag, value in sorted((usual | tags).items()) if value is not None]
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in given)
    header = struct.pack("<4sI8s", b"II*\0", 16 + len(data), signature)
    path.write_bytes(header + data + struct.pack("<H", len(given)) + entries + bytes(4))
    return path


def twelve_bit_tiff(path):
    bits = "".join(f"{round(grey * 4095 / 255):012b}" for grey in GREYS_HW.flat)
    return write_tiff(path, int(bits, 2).to_bytes(len(bits) // 8), {258: 12})


def white_is_zero_tiff(path):
    return write_tiff(path, ((255 - GREYS_HW) * 257).astype("<u2").tobytes(), {258: 16, 262: 0})


def white_is_zero_float_tiff(path):
    return write_tiff(path, (1 - GREYS_HW / 255).astype("<f4").tobytes(), {258: 32, 262: 0, 339: 3})


def with_fallback(path, frames, **options):
    fallback = np.full_like(frames[0], 99)
    fallback[..., 3:] = 255
    images = list(map(Image.fromarray, frames))
    return save(path, fallback, save_all=True, default_image=True, append_images=images, **options)


@pytest.mark.parametrize("format_", TAGGED_FORMATS)
@pytest.mark.parametrize("primaries", [9, 12])
def test_a_wide_gamut_comes_back_as_srgb(tmp_path, format_, primaries):
    path = save_tagged(tmp_path / "a", converted(card(5), primaries), format_, primaries, 13)

    assert_shows_cards(read(path), [5])


@pytest.mark.parametrize("format_", TAGGED_FORMATS)
@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_is_never_taken_for_srgb(tmp_path, format_, transfer):
    path = save_tagged(tmp_path / "a", card(5), format_, 9, transfer, icc_profile=SRGB_PROFILE)

    with pytest.raises(Rejected, match="HDR"):
        probe(Location(path))


def test_a_profile_goes_before_a_gamut(tmp_path):
    path = save_tagged(tmp_path / "a", card(5), "PNG", 12, 13, icc_profile=SRGB_PROFILE)

    assert_shows_cards(read(path), [5], tolerance=1)


def test_an_animation_has_a_gamut_too(tmp_path):
    first, second = (converted(frame, 12) for frame in cards(2))
    more = {"save_all": True, "append_images": [Image.fromarray(second)]}

    for format_ in ("PNG", "AVIF"):
        path = save_tagged(tmp_path / "a", first, format_, 12, 13, **more)
        assert_shows_cards(read(path), [0, 1])


@pytest.mark.parametrize(("primaries", "transfer"), [(1, 8), (10, 13)])
def test_a_colour_space_that_is_not_converted_is_named(tmp_path, primaries, transfer):
    with pytest.raises(Rejected, match=f"primaries {primaries}, transfer {transfer}"):
        probe(Location(save_tagged(tmp_path / "a", card(5), "PNG", primaries, transfer)))


def cropped_avif(path):
    stored = noise(0, 1, 96, 112)[0]
    stored[8:72, 12:108] = card(5)
    # A profile of 28 bytes makes a box as long as a `clap`, which then takes its place.
    options = {"quality": 100, "subsampling": "4:4:4", "icc_profile": bytes(28)}
    data = bytearray(save(path, stored, "AVIF", **options).read_bytes())
    start = data.index(b"colrprof")
    data[start : start + 36] = struct.pack(">4s8i", b"clap", 96, 1, 64, 1, 4, 1, -8, 1)
    number = sum(data.count(name, 0, start) for name in (b"ispe", b"pixi", b"av1C", b"nclx")) + 1
    data[data.index(number, data.index(b"ipma") + 15)] |= 0x80  # it must be marked as essential
    path.write_bytes(data)
    return path


def test_an_avif_is_cropped_to_its_clean_aperture(tmp_path):
    frames = read(cropped_avif(tmp_path / "a"))

    assert frames.shape == (1, 64, 96, 3)
    assert np.abs(frames - card(5).astype(int)).max() <= 3


@pytest.mark.parametrize("write", [twelve_bit_tiff, white_is_zero_tiff, white_is_zero_float_tiff])
def test_a_deep_grey_tiff_has_its_own_black_and_white(tmp_path, write):
    assert np.array_equal(read(write(tmp_path / "a.tif"))[0, ..., 0], GREYS_HW)


@pytest.mark.parametrize(
    ("tags", "signature"),
    [
        pytest.param({254: 1, 330: 16, 50706: 0x0401}, b"", id="DNG"),
        pytest.param({262: 32803}, b"", id="a mosaic on the first page"),
        pytest.param({}, b"CR\2\0", id="CR2"),
        pytest.param({254: 1, 330: 16}, b"", id="NEF"),
        pytest.param({254: 1, 330: 16, 256: None, 257: None}, b"", id="ARW"),
    ],
)
def test_a_raw_file_never_gives_its_preview(tmp_path, tags, signature):
    with pytest.raises(Rejected, match="raw file") as caught:
        probe(Location(write_tiff(tmp_path / "a", bytes(256), tags, signature)))
    assert caught.value.reason == "unsupported"


def test_a_raw_file_in_a_video_container_is_no_video(tmp_path):
    path = write_video(tmp_path / "a.cr3", cards(1), "-c:v mjpeg -f mov")
    path.write_bytes(path.read_bytes().replace(b"ftypqt  ", b"ftypcrx "))

    with pytest.raises(Rejected, match="raw file"):
        probe(Location(path))


@pytest.mark.parametrize("tags", [{330: 16}, {254: 1}], ids=["a pyramid", "a lone overview"])
def test_a_tiff_whose_first_page_is_its_best_is_read(tmp_path, tags):
    assert (read(write_tiff(tmp_path / "a", b"\x64" * 256, tags)) == 100).all()


def test_an_apng_of_one_frame_does_not_show_its_fallback(tmp_path):
    assert numbers_on(read(with_fallback(tmp_path / "a.png", cards(1, first=5)))) == [5]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("disposal", [Disposal.OP_NONE, Disposal.OP_PREVIOUS])
def test_a_fallback_does_not_shine_through(tmp_path, count, disposal):
    rgba = np.pad(cards(count), [(0, 0)] * 3 + [(0, 1)], constant_values=255)
    rgba[:, :24, :48, 3] = 0
    path = with_fallback(tmp_path / "a.png", rgba, blend=Blend.OP_OVER, disposal=disposal)

    for frame in read(path):
        assert np.array_equal(corners_of(frame), [(255, 255, 255), *CORNERS[1:]])


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"\xff\x0a" + bytes(99), "JPEG XL"),
        (b"\0\0\0\x0cJXL \r\n\x87\n" + bytes(99), "JPEG XL"),
        (b'<svg xmlns="http://www.w3.org/2000/svg" width="8" height="8"></svg>', "SVG"),
        (b"qoif" + struct.pack(">IIBB", 1, 1, 3, 0) + b"\xfe\0\0\0" + bytes(7) + b"\1", "QOI"),
    ],
)
def test_a_picture_of_a_kind_that_is_not_read_is_named(tmp_path, content, name):
    (tmp_path / "a").write_bytes(content)

    with pytest.raises(Rejected, match=f"{name}.*Save it as PNG") as caught:
        probe(Location(tmp_path / "a"))
    assert caught.value.reason == "unsupported"


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_lacks_only_its_end_marker_is_told_so(tmp_path, progressive):
    path = save(tmp_path / "a.jpg", card(5), "JPEG", progressive=progressive)
    path.write_bytes(path.read_bytes()[:-2])

    with pytest.raises(Rejected, match="end marker"):
        read(path)
