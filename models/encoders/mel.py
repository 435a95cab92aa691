"""Whisper's log-mel spectrogram, on the device, with the filters of transformers' extractor."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import WhisperFeatureExtractor

_FRAMES_A_POSITION = 2
_DECADES = 8  # of power, below a window's loudest, that are told apart


class LogMel:
    def __init__(self, config: Any, device: torch.device) -> None:
        extractor = WhisperFeatureExtractor(feature_size=config.num_mel_bins)
        self._hop = extractor.hop_length
        self._samples = config.max_source_positions * _FRAMES_A_POSITION * self._hop
        self._window = torch.hann_window(extractor.n_fft, device=device)
        self._filters = torch.tensor(extractor.mel_filters.T, dtype=torch.float32, device=device)

    def __call__(self, audio: Tensor) -> Tensor:
        """[windows, samples] at 16 kHz, which silence completes -> [windows, bins, frames]"""
        audio = pad(audio, (0, self._samples - audio.shape[1]))
        size = len(self._window)
        spectrum = torch.stft(audio, size, self._hop, window=self._window, return_complex=True)
        spectrum = spectrum[..., :-1]
        power = spectrum.real.square() + spectrum.imag.square()
        levels = (self._filters @ power).clamp(min=1e-10).log10()
        floor = levels.amax((1, 2), keepdim=True) - _DECADES
        return (torch.maximum(levels, floor) + 4) / 4
