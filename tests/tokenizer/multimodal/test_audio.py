import io
import math
from types import SimpleNamespace

import av
import numpy as np
import pytest
from transformers import Qwen3ASRFeatureExtractor

from kvbaton.checkpoint.audio import read_audio
from kvbaton.errors import RequestError
from kvbaton.tokenizer.api.http import form_body
from kvbaton.tokenizer.api.openai.transcriptions import Transcript
from kvbaton.tokenizer.multimodal.audio_decoding import decode
from kvbaton.tokenizer.multimodal.fetch import BadMedia
from kvbaton.tokenizer.multimodal.qwen3_asr import Qwen3AsrProcessor
from kvbaton.tokenizer.multimodal.segments import segments
from tests.mesh.features import picture
from tests.tiny_qwen_asr import RATE, sound, wav
from tests.tokenizer.scripted import settings_with


@pytest.fixture
def processor(tmp_path):
    return Qwen3AsrProcessor(read_audio(tmp_path, {"model_type": "qwen3_asr"}, settings_with()))


def recording(container, codec, rate, layout="mono", level=0.4):
    """A second of 440 Hz."""
    with av.open(file := io.BytesIO(), "w", format=container) as out:
        track = out.add_stream(codec, rate=rate, layout=layout)
        tone = level * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
        samples = np.repeat(tone, len(track.layout.channels)).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout=layout)
        frame.sample_rate = rate
        out.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize(
    "kind",
    [
        ("wav", "pcm_mulaw", 8000),
        ("wav", "pcm_s24le", 96000, "7.1"),
        ("wav", "pcm_f32le", 16000, "stereo"),
        ("mp3", "mp3", 44100, "stereo"),
        ("flac", "flac", 22050),
        ("ogg", "libopus", 48000, "stereo"),
        ("mp4", "aac", 44100, "stereo"),
        ("webm", "libopus", 48000),
    ],
    ids=str,
)
def test_every_format_gives_the_tone_at_its_pitch_level_and_length(kind):
    clip = decode(recording(*kind), RATE, 5, math.inf)
    middle = clip[RATE // 4 : 3 * RATE // 4]
    assert clip.dtype == np.float32 and len(clip) == pytest.approx(RATE, rel=0.05)
    assert 2 * np.abs(np.fft.rfft(middle)).argmax() == 440
    assert middle.std() == pytest.approx(0.4 / math.sqrt(2), rel=0.07)


def test_a_file_may_be_cut_short_or_joined_from_others():
    assert np.array_equal(decode(wav(sound(1))[: 44 + RATE], RATE, 5, math.inf), sound(1)[: RATE // 2])
    joined = recording("mp3", "mp3", 44100, "stereo") + recording("mp3", "mp3", 22050)
    assert len(decode(joined, RATE, 5, math.inf)) == pytest.approx(2 * RATE, rel=0.1)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not a WAV"),
        (picture(0), "not a WAV"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.mp3\n", "not a WAV"),
        (recording("wav", "adpcm_ms", 8000), "usual codec"),
        (wav(sound(0)), "no samples|not a WAV"),
        (wav(sound(2.1)), "longer than the limit of 2 s"),
        (recording("wav", "pcm_f32le", RATE, level=math.nan), "not finite"),
        (recording("wav", "pcm_u8", 10), "has 10 samples a second"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(data, words):
    with pytest.raises(BadMedia, match=words):
        decode(data, RATE, 2, math.inf)


def test_decoding_stops_at_its_deadline():
    with pytest.raises(BadMedia, match="takes too long"):
        decode(wav(sound(1)), RATE, 2, 0)


@pytest.mark.parametrize("seconds", [0.001, 0.5, 8, 17.013])
def test_spectrograms_are_those_of_transformers(processor, seconds):
    expected = Qwen3ASRFeatureExtractor()(
        clip := sound(seconds), sampling_rate=RATE, padding=True, return_attention_mask=True
    )
    windows = processor.spectrogram(clip)
    assert list(map(len, windows)) == processor.windows(len(clip))
    frames = expected["input_features"][0, :, : expected["attention_mask"].sum()].T
    np.testing.assert_allclose(np.concatenate(windows), frames, atol=1e-3)


def test_a_long_clip_is_cut_in_its_pauses():
    clip = sound(25)
    for start in (8.3, 17.5):
        clip[int(start * RATE) : int((start + 0.45) * RATE)] = 0
    parts = segments(clip, RATE, 10)
    assert np.array_equal(np.concatenate(parts), clip) and len(parts) == 3
    assert not any(each[-100:].any() for each in parts[:-1])


def test_a_transcript_comes_in_order_and_without_the_openings(processor):
    transcript = Transcript(processor, 4, "")
    deltas = [
        (1, "language None<asr_text>", "stop", ""),
        (0, "language Eng", None, ""),
        (2, "language Chinese<asr_text>你", None, ""),
        (0, "lish<asr_text>Hello ", None, "Hello"),
        (0, "there.", "stop", " there.你"),
        (3, "language Chinese<asr_text>吗", "stop", ""),
        (2, "好", "length", "好吗"),
    ]
    for index, text, reason, new in deltas:
        delta = SimpleNamespace(sequence=SimpleNamespace(index=index), text=text, finish_reason=reason)
        assert transcript.add(delta) == new
    assert transcript.language == "English"


def test_a_form_keeps_its_bytes_and_must_be_whole():
    kind, field = (
        'multipart/form-data; boundary="b"',
        b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n',
    )
    assert form_body.parse(field + b"\r\n\xff--b\r\n\r\n--b--\r\n", kind) == {"file": b"\r\n\xff--b\r\n"}
    for body, words in (
        (field + b"cut", "must end with its boundary"),
        ((field + b"\r\n") * 65 + b"--b--", "at most 64 fields"),
        (b"--b\r\n\r\nx\r\n--b--", "without a name"),
    ):
        with pytest.raises(RequestError, match=words):
            form_body.parse(body, kind)
