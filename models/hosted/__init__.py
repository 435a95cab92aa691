"""transformers' modelling code on Hocket's caches, matrices and collectives."""
