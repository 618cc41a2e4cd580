"""Print the spans of speech in a WAV file, with the pretrained Silero VAD.

The model hears 32 ms at a time and carries its state, as it would on a live microphone. The weights are the
Silero Team's (MIT).
"""

import argparse
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from _support import Checkpoint, ExampleError, Floats, run, wheel_file
from scipy.io import wavfile

import fastconv as fc

WHEEL = ("silero-vad", "6.3")
RATE = 16_000
FRAME = 512  # New samples per step.
CONTEXT = 64  # Samples of the frame before that the model also sees.
BINS = 129
HIDDEN = 128

SHORTEST_SPEECH = 0.25  # Seconds.
SHORTEST_PAUSE = 0.1


class SileroVad:
    """The probability of speech in each frame of 16 kHz audio."""

    def __init__(self, path: Path) -> None:
        checkpoint = Checkpoint(path, "Silero VAD")

        def layer(name: str, *shape: int, stride: int = 1, post: str = "relu") -> fc.Conv:
            w, bias = checkpoint.take(f"{name}.weight", *shape), checkpoint.take(f"{name}.bias", shape[0])
            return fc.Conv(w, bias, stride=stride, padding=shape[-1] // 2, channels_last=True, post=post)

        # A short-time Fourier transform as a convolution: the real parts, then the imaginary ones, squared.
        self.fourier = fc.Conv(
            checkpoint.take("stft_conv.weight", 2 * BINS, 1, 256),
            stride=128,
            padding=[(0, 64)],
            padding_mode="reflect",
            channels_last=True,
            post="square",
        )
        self.encoder = [
            layer("conv1", 128, BINS, 3),
            layer("conv2", 64, 128, 3, stride=2),
            layer("conv3", 64, 64, 3, stride=2),
            layer("conv4", HIDDEN, 64, 3),
        ]
        weights = {}
        for source in ("ih", "hh"):
            weights[f"weight_{source}"] = checkpoint.take(f"lstm_cell.weight_{source}", 4 * HIDDEN, HIDDEN)
            weights[f"bias_{source}"] = checkpoint.take(f"lstm_cell.bias_{source}", 4 * HIDDEN)
        self.lstm = fc.LSTM(weights)
        self.head = layer("final_conv", 1, HIDDEN, 1, post="sigmoid")
        checkpoint.check_all_taken()

    def __call__(self, frames: Iterable[Floats]) -> Iterator[float]:
        """Yield each frame's probability as soon as the frame arrives."""
        window, state = np.zeros(CONTEXT + FRAME, np.float32), None
        for frame in frames:
            window = np.concatenate([window[-CONTEXT:], frame])
            squares = self.fourier(window[:, None])
            x = np.sqrt(squares[:, :BINS] + squares[:, BINS:])
            for layer in self.encoder:
                x = layer(x)
            # The strides have left one position, (1, HIDDEN), which the LSTM takes as a batch of one.
            y, state = self.lstm.step(x, state)
            yield self.head(np.maximum(y, 0)).item()


def load_audio(path: Path) -> Floats:
    """A PCM or floating-point WAV file as one channel at 16 kHz, with full scale at 1."""
    try:
        rate, stored = wavfile.read(path)
    except OSError as error:
        raise ExampleError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, ArithmeticError, UnboundLocalError, struct.error) as error:
        raise ExampleError(
            f"cannot read {path} as a WAV file ({error}); other formats convert with: ffmpeg -i FILE out.wav"
        ) from error
    samples = stored.mean(axis=1, dtype=np.float32) if stored.ndim == 2 else stored.astype(np.float32)
    if stored.dtype.kind != "f":
        samples /= 2.0 ** (8 * stored.itemsize - 1)
    if stored.dtype.kind == "u":
        samples -= 1
    if rate <= 0:
        raise ExampleError(f"{path} gives its sample rate as {rate}")
    if not np.isfinite(samples).all():
        raise ExampleError(f"{path} holds samples that are NaN or infinite")
    if rate != RATE and samples.size:
        from scipy.signal import resample_poly  # Slow to import, and most speech needs no resampling.

        samples = resample_poly(samples, RATE, rate)
    return np.asarray(samples, np.float32)


def split_frames(samples: Floats) -> Floats:
    """``(frames, FRAME)``, the last frame filled up with silence."""
    return np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME)


def speech_spans(probabilities: Iterable[float], threshold: float = 0.5) -> Iterator[tuple[float, float]]:
    """Yield ``(start, end)`` in seconds as each span ends.

    Speech starts at `threshold` and lasts down to 70% of it, so a wavering probability does not chop it up.
    """
    seconds = FRAME / RATE
    start, end = None, 0.0
    for frame, probability in enumerate(probabilities):
        now = frame * seconds
        if probability >= (threshold if start is None else 0.7 * threshold):
            start, end = now if start is None else start, now + seconds
        elif start is not None and now + seconds - end >= SHORTEST_PAUSE:
            if end - start >= SHORTEST_SPEECH:
                yield start, end
            start = None
    if start is not None and end - start >= SHORTEST_SPEECH:
        yield start, end


def default_weights() -> Path:
    return wheel_file(*WHEEL, "silero_vad/data/silero_vad_16k.safetensors")


def sample_recording() -> Path:
    """Thirty seconds of a conversation, from pyannote.audio."""
    return wheel_file("pyannote-audio", "4.2.0", "pyannote/audio/sample/sample.wav")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print the spans of speech in a WAV file, with Silero VAD.")
    parser.add_argument("wav", nargs="?", type=Path, help="a WAV file (default: download a 30 s sample)")
    parser.add_argument("--weights", type=Path, help="silero_vad_16k.safetensors (default: download it)")
    parser.add_argument("--threshold", type=float, default=0.5, help="where speech starts (default: 0.5)")
    options = parser.parse_args(arguments)
    if not 0 < options.threshold < 1:
        parser.error(f"--threshold must be between 0 and 1, got {options.threshold}")

    samples = load_audio(options.wav or sample_recording())
    model = SileroVad(options.weights or default_weights())
    duration, speech = len(samples) / RATE, 0.0
    for start, end in speech_spans(model(split_frames(samples)), options.threshold):
        end = min(end, duration)
        speech += end - start
        print(f"{start:8.2f} s to {end:8.2f} s")
    print(f"{speech:.2f} s of speech in {duration:.2f} s")


if __name__ == "__main__":
    run(main)
