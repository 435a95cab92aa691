"""Hocket's own code for a few families: the fused path, and latent attention."""
