"""Images and audio from strangers: fetched only where allowed, and decoded in other processes."""
