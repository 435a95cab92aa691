"""Plain asyncio actors, the channels between them, and the hosts that run them."""
