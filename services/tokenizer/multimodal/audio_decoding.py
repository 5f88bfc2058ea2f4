"""Decodes an audio file into one channel at the model's rate, with FFmpeg's libraries."""

import io
import time
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import av
import numpy as np

from .fetch import BadMedia

FORMATS = "WAV, MP3, FLAC, Ogg, M4A or WebM"
# FFmpeg has hundreds of readers and decoders, among them playlists that would open other files.
_OPTIONS = {
    "format_whitelist": "wav,mp3,flac,ogg,mov,matroska,aac",
    "protocol_whitelist": "none",
    "codec_whitelist": "mp3,mp3float,flac,vorbis,libvorbis,opus,libopus,aac,alac,"
    "pcm_u8,pcm_s16le,pcm_s24le,pcm_s32le,pcm_f32le,pcm_f64le,pcm_s16be,pcm_alaw,pcm_mulaw",
}
_RATES = range(1000, 768_001)


def decode(data: bytes, rate: int, most_seconds: int, deadline: float) -> np.ndarray:
    """Float32 samples: the mean of the channels of the first audio track. `deadline` is by `time.monotonic`."""
    samples = bytearray()
    try:
        with av.open(io.BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise BadMedia("has no audio track")
            # A browser's recording states no length, and others may state a wrong one, so only samples count.
            for frame in _resampled(_frames(file, deadline), rate):
                samples += frame.to_ndarray().reshape(frame.samples, -1).mean(1).tobytes()
                if len(samples) > 4 * rate * most_seconds:
                    raise BadMedia(f"is longer than the limit of {most_seconds} s")
    except (av.FFmpegError, OSError, ValueError):
        raise BadMedia(f"is damaged, or is not a {FORMATS} file with a usual codec") from None
    if not samples:
        raise BadMedia("has no samples")
    clip = np.frombuffer(samples, np.float32)
    if not max(clip.max(), -clip.min()) < 1e6:  # which is also false for NaN
        raise BadMedia("has samples that are not finite, or far beyond full scale")
    return clip


def _frames(file: Any, deadline: float) -> Iterator[av.AudioFrame]:
    """Like a player, it skips damaged packets, with which many MP3 files start or end."""
    track = file.streams.audio[0]
    if track.codec_context is None or track.codec_context.name not in _OPTIONS["codec_whitelist"].split(","):
        raise ValueError("its codec is not among those allowed")
    for packet in file.demux(track):
        if time.monotonic() > deadline:
            raise BadMedia("takes too long to decode")
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            continue


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    """A file that was joined from others may change its rate or its channels."""
    for (own_rate, *_), alike in groupby(
        frames, lambda each: (each.rate, each.layout.name, each.format.name)
    ):
        if own_rate not in _RATES:
            raise BadMedia(f"has {own_rate} samples a second; the limits are {_RATES[0]} and {_RATES[-1]}")
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in alike:
            frame.pts = None  # or a gap in the times would be an error
            yield from resampler.resample(frame)
        yield from resampler.resample(None)
