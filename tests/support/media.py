"""Media files made in memory, and a pipe to send them through."""

import io
import zipfile
from functools import cache

import av
import numpy as np
import soundfile

from audio_airealnet import load_audio
from tests.conftest import CHECKOUT

EXAMPLE = CHECKOUT / "real_or_clone" / "example.opus"


@cache
def load_example_pcm(rate_hz=16_000, seconds=3.0):
    """The start of the example as 16-bit samples, which every lossless format stores exactly."""
    return np.round(load_audio(EXAMPLE, rate_hz=rate_hz)[: round(seconds * rate_hz)] * 30_000).astype(np.int16)


def encode_with_soundfile(samples, rate_hz=16_000, format="WAV", subtype="PCM_16"):
    """`samples` is (time,) or (time, channels)."""
    file = io.BytesIO()
    soundfile.write(file, samples, rate_hz, format=format, subtype=subtype)
    return file.getvalue()


def encode_with_ffmpeg(
    format,
    codec,
    rate_hz=48_000,
    *,
    samples=None,
    video=False,
    to_pipe=False,
    path=None,
    tags=(),
    codec_options=None,
    **options,
):
    """`samples` is int16, (channels, time). With `to_pipe`, the muxer cannot seek back to write the length."""
    samples = load_example_pcm(rate_hz)[None] if samples is None else samples
    layout = {1: "mono", 2: "stereo"}[len(samples)]
    file = io.BytesIO()
    if to_pipe:
        file = _Unseekable()
    with av.open(path or file, "w", format=format, options=options) as container:
        container.metadata.update(tags)
        track = container.add_stream(codec, rate=rate_hz, layout=layout, options=codec_options)
        if video:
            video_stream = container.add_stream("mpeg4", rate=5, width=32, height=32)
            black = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            for black.pts in range(20):  # One second longer than the audio.
                container.mux(video_stream.encode(black))
            container.mux(video_stream.encode(None))
        for start in range(0, samples.shape[1], 1024):
            planes = np.ascontiguousarray(samples[:, start : start + 1024])
            frame = av.AudioFrame.from_ndarray(planes, format="s16p", layout=layout)
            frame.sample_rate = rate_hz
            frame.pts = start
            container.mux(track.encode(frame))
        container.mux(track.encode(None))
    return path.read_bytes() if path else file.getvalue()


def mux_tracks(format, codec, tracks, *, rate_hz=16_000, default_track=0, video=False, **options):
    """Each of `tracks` is a list of (start_s, mono int16 samples). The video starts at 0."""
    file = io.BytesIO()
    with av.open(file, "w", format=format, options=options) as container:
        streams = [container.add_stream(codec, rate=rate_hz, layout="mono") for _ in tracks]
        streams[default_track].disposition = av.stream.Disposition.default
        packets = []
        if video:
            video_stream = container.add_stream("mpeg4", rate=5, width=32, height=32)
            black = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            black.pts = 0
            packets += video_stream.encode(black) + video_stream.encode(None)
        container.start_encoding()
        for stream, segments in zip(streams, tracks, strict=True):
            for start_s, samples in segments:
                for offset in range(0, len(samples), 320):
                    frame = av.AudioFrame.from_ndarray(samples[None, offset : offset + 320], "s16p", "mono")
                    frame.sample_rate = rate_hz
                    frame.pts = round(start_s * rate_hz) + offset
                    packets += stream.encode(frame)
            packets += stream.encode(None)
        container.mux(sorted(packets, key=lambda packet: packet.pts * packet.time_base))
    return file.getvalue()


def measure_correlation(first, second):
    """The highest normalized correlation of the first 2 s, within 50 samples of lag."""
    first = first[:32_000].astype(float)
    second = second[:32_000].astype(float)
    return np.correlate(np.pad(first, 50), second).max() / np.linalg.norm(first) / np.linalg.norm(second)


def make_amr(format="amr"):
    """Three seconds of 12.2 kbit/s frames. PyAV has no AMR encoder, so their content is random."""
    rng = np.random.default_rng(0)
    raw = b"#!AMR\n" + b"".join(b"\x3c" + rng.bytes(31) for _ in range(150))
    if format == "amr":
        return raw
    file = io.BytesIO()
    with av.open(io.BytesIO(raw)) as source, av.open(file, "w", format=format) as target:
        track = target.add_stream_from_template(source.streams.audio[0], opaque=True)
        for packet in source.demux():
            if packet.size:
                packet.stream = track
                target.mux(packet)
    return file.getvalue()


def make_zip(files, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


class _Unseekable(io.BytesIO):
    def seekable(self):
        return False


class Pipe:
    """An unseekable file that returns at most 700 bytes per read."""

    def __init__(self, data):
        self._file = io.BytesIO(data)
        self.sent_bytes = 0

    def read(self, count):
        data = self._file.read(min(count, 700))
        self.sent_bytes += len(data)
        return data
