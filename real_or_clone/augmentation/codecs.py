"""Round trips through lossy codecs. Each returns a waveform of the input's length."""

import ctypes.util
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import cast

import av
import numpy as np
import soxr

from audio_airealnet import SAMPLE_RATE_HZ, Waveform, load_audio
from real_or_clone.augmentation.effects import apply_telephone_band, set_level

TELEPHONE_RATE_HZ = 8_000
AMR_FRAME_SAMPLES = 160
AMR_MODES_BPS = (4750, 5150, 5900, 6700, 7400, 7950, 10_200, 12_200)
# Trailing silence keeps the rounding between sample rates from shortening the output.
PADDING_SAMPLES = 16


@dataclass(frozen=True)
class FfmpegCodec:
    """An encoder and decoder of the FFmpeg that PyAV bundles."""

    encoder: str
    decoder: str
    sample_format: str
    default_bitrate_bps: int
    fixed_rate_hz: int | None = None
    priming_samples: int = 0  # the delay that the decoder does not remove
    unflushed_samples: int = 0  # the input that remains in the filters at the end
    low_complexity_options: dict[str, str] = field(default_factory=dict)

    def transcode(self, waveform: Waveform, bitrate_bps: int, rate_hz: int, low_complexity: bool) -> Waveform:
        rate_hz = self.fixed_rate_hz or rate_hz
        encoder = cast(av.AudioCodecContext, av.CodecContext.create(self.encoder, "w"))
        encoder.sample_rate = rate_hz
        encoder.layout = "mono"
        encoder.format = self.sample_format
        encoder.bit_rate = bitrate_bps
        encoder.options = dict(self.low_complexity_options if low_complexity else {})
        encoder.thread_count = 1
        encoder.open()
        samples = _resample(np.pad(waveform, (0, self.unflushed_samples)), SAMPLE_RATE_HZ, rate_hz)
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = rate_hz
        frame.pts = 0
        packets = [*encoder.encode(frame), *encoder.encode(None)]
        if self.encoder != "libmp3lame":
            # Drops the `skip_samples` side data, which would trim the encoder delay a second time.
            packets = [av.Packet(bytes(packet)) for packet in packets]

        decoder = cast(av.AudioCodecContext, av.CodecContext.create(self.decoder, "r"))
        decoder.sample_rate = rate_hz
        decoder.layout = "mono"
        decoder.extradata = encoder.extradata
        fifo = av.AudioFifo()
        for packet in [*packets, None]:
            for frame in decoder.decode(packet):
                frame.pts = None  # the FIFO requires gapless timestamps from zero
                fifo.write(frame)
        output = fifo.read()
        assert output is not None
        decoded = output.to_ndarray()[0, self.priming_samples :].astype(np.float32, copy=False)
        if output.format.name == "s16":
            decoded /= 32768
        return _resample(decoded, output.sample_rate, SAMPLE_RATE_HZ)


@dataclass(frozen=True)
class MobileCodec:
    """A narrowband codec that PyAV can only decode. `encode` turns 16-bit samples at 8 kHz into a file."""

    encode: Callable[[np.ndarray, int], bytes]
    default_bitrate_bps: int

    def transcode(self, waveform: Waveform, bitrate_bps: int, rate_hz: int, low_complexity: bool) -> Waveform:
        narrowband = _resample(set_level(waveform), SAMPLE_RATE_HZ, TELEPHONE_RATE_HZ)
        return load_audio(self.encode((narrowband.clip(-1, 1) * (2**15 - 1)).astype(np.int16), bitrate_bps))


@cache
def load_amr_encoder() -> ctypes.CDLL | None:
    """Return the system's opencore-amrnb, or None if it is not installed."""
    name = ctypes.util.find_library("opencore-amrnb")
    return ctypes.CDLL(name) if name else None


def find_missing_amr() -> str:
    """Describe the AMR encoder if it is not installed, and otherwise return an empty string."""
    return "" if load_amr_encoder() else "the system library opencore-amrnb (in Debian, libopencore-amrnb0)"


def _encode_gsm(samples: np.ndarray, _bitrate_bps: int) -> bytes:
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, samples, TELEPHONE_RATE_HZ, "GSM610", format="WAV")
    return file.getvalue()


def _encode_amr(samples: np.ndarray, bitrate_bps: int) -> bytes:
    if not (library := load_amr_encoder()):
        raise OSError(f"AMR encoding requires {find_missing_amr()}")
    library.Encoder_Interface_init.restype = ctypes.c_void_p
    state = ctypes.c_void_p(library.Encoder_Interface_init(0))
    packet = ctypes.create_string_buffer(64)
    file = bytearray(b"#!AMR\n")
    for frame in np.pad(samples, (0, -len(samples) % AMR_FRAME_SAMPLES)).reshape(-1, AMR_FRAME_SAMPLES):
        size = library.Encoder_Interface_Encode(state, AMR_MODES_BPS.index(bitrate_bps), frame.ctypes, packet, 0)
        file += packet.raw[:size]
    library.Encoder_Interface_exit(state)
    return bytes(file)


CODECS: dict[str, FfmpegCodec | MobileCodec] = {
    # Opus complexity 2 of 10 is nearly twice as fast, with nearly the same distortion.
    "opus": FfmpegCodec("libopus", "opus", "flt", 16_000, low_complexity_options={"compression_level": "2"}),
    "mp3": FfmpegCodec("libmp3lame", "mp3float", "fltp", 32_000),
    "aac": FfmpegCodec(
        "aac", "aac", "fltp", 32_000, priming_samples=1024, low_complexity_options={"aac_coder": "fast"}
    ),
    "mulaw": FfmpegCodec("pcm_mulaw", "pcm_mulaw", "s16", 64_000, TELEPHONE_RATE_HZ),
    "alaw": FfmpegCodec("pcm_alaw", "pcm_alaw", "s16", 64_000, TELEPHONE_RATE_HZ),
    "g722": FfmpegCodec("g722", "g722", "s16", 64_000, SAMPLE_RATE_HZ, priming_samples=22, unflushed_samples=22),
    "gsm": MobileCodec(_encode_gsm, 13_000),
    "amr": MobileCodec(_encode_amr, 7_400),
}


def apply_codec(
    waveform: Waveform,
    codec: str,
    bitrate_bps: int | None = None,
    rate_hz: int = SAMPLE_RATE_HZ,
    low_complexity: bool = True,
) -> Waveform:
    """Encode `waveform` and decode it again.

    Args:
        waveform: The input at 16 kHz.
        codec: A key of `CODECS`.
        bitrate_bps: The bitrate, or None for the codec's default.
        rate_hz: The sample rate to encode at. Telephone codecs always use their own.
        low_complexity: Whether to use the encoder's faster mode.

    Returns:
        A 16 kHz waveform of the same length.

    Raises:
        ValueError: If `codec` is unknown.
    """
    if codec not in CODECS:
        raise ValueError(f"codec must be one of {', '.join(CODECS)}, got {codec!r}")
    bitrate_bps = bitrate_bps or CODECS[codec].default_bitrate_bps
    padded = np.pad(waveform, (0, PADDING_SAMPLES))
    return CODECS[codec].transcode(padded, bitrate_bps, rate_hz, low_complexity)[: len(waveform)]


def apply_telephone_codec(
    waveform: Waveform, codec: str, bitrate_bps: int | None = None, low_complexity: bool = True
) -> Waveform:
    """Band-pass to the telephone band, and then `apply_codec` at 8 kHz."""
    return apply_codec(apply_telephone_band(waveform), codec, bitrate_bps, TELEPHONE_RATE_HZ, low_complexity)


def _resample(samples: Waveform, from_hz: int, to_hz: int) -> Waveform:
    return samples if from_hz == to_hz else soxr.resample(samples, from_hz, to_hz)
