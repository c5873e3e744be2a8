"""A group decodes to the same pixels, whatever was decoded before it."""

import io

import numpy as np
import pytest

from helpers.optional import need

av = need("av")
from rollstore.storage import video  # noqa: E402

SHAPE = 64, 64, 3
X265 = "log-level=none:info=0:open-gop=0"
# For each encoder, the options of two streams whose headers differ.
OPTIONS = {
    "libx264": [{"crf": "30", "tune": "fastdecode"}, {"crf": "18", "tune": "fastdecode"}],
    "libx265": [{"x265-params": X265}, {"x265-params": f"{X265}:cbqpoffs=6:colormatrix=bt709"}],
    "mpeg4": [{}, {"mpeg_quant": "1"}],
    "libsvtav1": [{"preset": "12"}, {"preset": "12", "colorspace": "bt709", "color_range": "pc"}],
}


def groups_of(encoder, options):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream(encoder, 30, {"g": "2", **options}, height=64, width=64, pix_fmt="yuv420p")
        with video._usual_priority():
            container.start_encoding()
        for number in range(4):
            pixels = np.random.default_rng(number).integers(0, 255, (8, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    file.seek(0)
    frames = video.Stream(file)
    return [video.Group.unpack(frames.on_its_way(frame, is_first=True)[4:]) for frame in (0, 2)]


def header_in_band(group):
    """As joining files puts it before a keyframe. AV1's keyframes have theirs anyway."""
    if group.codec == "mpeg4":
        return group.extradata
    if group.codec == "av1":
        return b""
    rest, units = io.BytesIO(group.extradata), []
    # avcC has two lists of units, and hvcC three. Before each are this many bytes, of which the last has its length.
    for skipped in {"h264": (6, 1), "hevc": (26, 3, 3)}[group.codec]:
        for _ in range(rest.read(skipped)[-1] & 0x1F):
            units.append(rest.read(int.from_bytes(rest.read(2), "big")))
    return b"".join(len(unit).to_bytes(4, "big") + unit for unit in units)


def pixels_of(group):
    return np.stack([pixels for _, pixels in video.decode(group.pack(), [0, 1], SHAPE)])


@pytest.mark.parametrize("encoder", OPTIONS)
def test_a_header_in_one_groups_packets_does_not_reach_another_group(encoder):
    healthy, (other, _) = (groups_of(encoder, options) for options in OPTIONS[encoder])
    (frame, keyframe), *rest = other.packets
    joined = healthy[0]._replace(packets=[(frame, header_in_band(other) + keyframe), *rest])
    assert other.extradata != joined.extradata
    groups, alone = [*healthy, joined], []
    for group in groups:
        video._Decoder.idle.clear()
        alone.append(pixels_of(group))
    assert np.array_equal(alone[2], pixels_of(other))
    for number in (1, 2, 1, 0, 2, 0, 1):
        assert np.array_equal(pixels_of(groups[number]), alone[number])


@pytest.mark.parametrize("encoder", ["libx264", "libx265", "libsvtav1"])
def test_ordinary_groups_share_a_decoder(encoder):
    video._Decoder.idle.clear()
    for group in groups_of(encoder, OPTIONS[encoder][0]):
        pixels_of(group)
    assert len(video._Decoder.idle) == 1
