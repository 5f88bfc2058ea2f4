"""Qwen3-ASR's spectrograms, and the form of its transcripts."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from transformers.audio_utils import mel_filter_bank
from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

from kvbaton.checkpoint.audio import Audio

_RANGE = 8.0  # powers of ten below a clip's loudest bin, to which quieter ones are raised
_MARKER = "<asr_text>"


class Qwen3AsrProcessor:
    """It computes in numpy what transformers' feature extractor needs torch for."""

    placeholder = "<|audio_pad|>"
    languages: dict[str, str] = LANGUAGE_CODE_TO_NAME  # by ISO code

    def __init__(self, audio: Audio) -> None:
        self.audio = audio
        filters = mel_filter_bank(1 + audio.fft // 2, audio.bins, 0.0, 8000.0, audio.rate, "slaney", "slaney")
        self._filters, self._taper = filters.astype(np.float32), np.hanning(audio.fft + 1)[:-1]

    def windows(self, samples: int) -> list[int]:
        """The frames of each window of a clip."""
        frames, most = max(samples, self.audio.least_samples) // self.audio.hop, self.audio.window_frames
        return [min(most, frames - first) for first in range(0, frames, most)]

    def spectrogram(self, clip: np.ndarray) -> list[np.ndarray]:
        """Each window as float32 [frames, bins]."""
        audio, first, windows = self.audio, 0, []
        if len(clip) < audio.least_samples:
            clip = np.pad(clip, (0, audio.least_samples - len(clip)))
        frames = sliding_window_view(np.pad(clip, audio.fft // 2, "reflect"), audio.fft)[:: audio.hop]
        for count in self.windows(len(clip)):
            power = np.abs(np.fft.rfft(frames[first : first + count] * self._taper)) ** 2
            windows.append(np.log10(np.maximum(power.astype(np.float32) @ self._filters, 1e-10)))
            first += count
        floor = max(each.max() for each in windows) - _RANGE
        for each in windows:
            each[:] = (np.maximum(each, floor) + 4) / 4
        return windows

    def opening(self, language: str) -> str:
        """The start of an answer in this language, given by its name."""
        return f"language {language}{_MARKER}"

    def split(self, answer: str) -> tuple[str, str] | None:
        """The language's name, if it heard one, and the transcript so far. None until the transcript starts."""
        head, marker, transcript = answer.partition(_MARKER)
        language = head.strip().removeprefix("language").strip()
        return (language if language in self.languages.values() else "", transcript) if marker else None
