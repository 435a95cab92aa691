"""Encoders, encoder-decoders and vision towers: transformers' code on Hocket's layers."""
