"""OpenAI's format: reads its request bodies and writes its replies. It runs nothing."""
