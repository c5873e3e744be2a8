"""Encodes a camera of the LeRobot sample anew, with each codec that such datasets have. It needs PyAV."""

from fractions import Fraction

import av

from helpers.pictures import picture
from rollstore.storage import video

TOP = "videos/observation.images.top/chunk-000/file-000.mp4"


def with_video(folder, codec, options, count=36, shape=(64, 96, 3)):
    """Replaces a camera's file by one whose keyframes know nothing of the episodes."""
    with av.open(str(folder / TOP), "w") as container:
        stream = container.add_stream(codec, Fraction(30), options, height=shape[0], width=shape[1], pix_fmt="yuv420p")
        with video._usual_priority():
            container.start_encoding()
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number, shape), "rgb24")))
        container.mux(stream.encode(None))
    return folder


ENCODERS = {
    "h264 with B-frames": ("libx264", {"x264-params": "keyint=8:scenecut=0:bframes=3:b-adapt=0"}),
    "h264 in open groups": ("libx264", {"x264-params": "keyint=8:scenecut=0:bframes=2:b-adapt=0:open-gop=1"}),
    "hevc in open groups": ("libx265", {"x265-params": "keyint=8:scenecut=0:bframes=2:b-adapt=0:log-level=none"}),
    "mpeg4 with B-frames": ("mpeg4", {"g": "7", "bf": "2", "qmax": "2"}),
    "av1 in one group": ("libsvtav1", {"g": "99", "preset": "12"}),
}
