"""Reads how a model takes audio, from its config and that of its feature extractor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvbaton.config.settings import ModelSettings
from kvbaton.errors import StartupError

from .json_files import read_optional

_SHRINK = 8  # frames to a token: three convolutions of stride 2


@dataclass(frozen=True, kw_only=True)
class Audio:
    """Qwen3-ASR's: a clip is a log-mel spectrogram, which the tower takes in windows that do not see each other."""

    audio_token: int
    rate: int  # samples a second
    hop: int  # samples from one frame to the next
    fft: int  # samples in a frame
    least_samples: int  # a shorter clip is padded with silence
    bins: int
    chunk_frames: int  # convolutions work within chunks
    window_frames: int  # and attention within windows of whole chunks

    def tokens(self, frames: int) -> int:
        chunks, rest = divmod(frames, self.chunk_frames)
        return chunks * -(-self.chunk_frames // _SHRINK) + -(-rest // _SHRINK)

    @property
    def most_tokens(self) -> int:
        """Of a window. The tower warms up on whole ones."""
        return self.tokens(self.window_frames)

    least_tokens = most_tokens

    def sample_size(self, tokens: int) -> tuple[int, int]:
        return self.window_frames, self.bins


def read_audio(folder: Path, config: dict[str, Any], settings: ModelSettings) -> Audio | None:
    """None if the model takes none."""
    if config["model_type"] != "qwen3_asr" or settings.language_model_only:
        return None
    nested = read_optional(folder / "processor_config.json").get("feature_extractor")
    features = nested if isinstance(nested, dict) else read_optional(folder / "preprocessor_config.json")
    tower = config.get("audio_config") or {}

    def count(source: dict[str, Any], name: str, default: int, least: int = 1) -> int:
        if type(value := source.get(name, default)) is not int or value < least:
            raise StartupError(
                f"the audio config's {name} must be a whole number from {least}, not {value!r}"
            )
        return value

    chunk, fft = 2 * count(tower, "n_window", 50), count(features, "n_fft", 400)
    return Audio(
        audio_token=count(config, "audio_token_id", 151676),
        rate=count(features, "sampling_rate", 16000),
        hop=count(features, "hop_length", 160),
        fft=fft,
        least_samples=max(fft, count(features, "min_length", 8000, 0)),
        bins=count(tower, "num_mel_bins", 128),
        chunk_frames=chunk,
        window_frames=count(tower, "n_window_infer", 800, chunk) // chunk * chunk,
    )
