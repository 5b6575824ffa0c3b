"""Make real_or_clone/example.opus: a synthetic voice note that we may publish.

The voice is Piper's en_US-ljspeech-medium, trained on the public-domain LJ Speech recordings.
Run as `python -m benchmarks.make_example`. Piper draws random noise, so each run gives other bytes.
"""

from pathlib import Path

import av
import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TEXT = (
    "Hello, it's me. I have lost my phone, so I am using a new number. "
    "Before you believe a message like this one, call me back on the old one."
)
EXAMPLE = Path(__file__).parents[1] / "real_or_clone" / "example.opus"


def main() -> None:
    model, config = (hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
    voice = PiperVoice.load(model, config)
    samples = 0.7 * np.concatenate([sentence.audio_float_array for sentence in voice.synthesize(TEXT)])
    frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
    frame.sample_rate = voice.config.sample_rate
    with av.open(EXAMPLE, "w") as container:
        stream = container.add_stream("libopus", rate=48_000, layout="mono", bit_rate=24_000)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    print(f"{EXAMPLE}: {len(samples) / frame.sample_rate:.1f} s, {EXAMPLE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
