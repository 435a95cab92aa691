"""Batch jobs: a file of OpenAI requests in, a file of results out, resumable at any point."""
