"""Many replicas behind one engine: where requests go, and what happens when a replica fails."""
