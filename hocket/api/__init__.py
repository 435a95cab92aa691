"""The HTTP API, apart from its transport: the server and batch jobs both speak it through here."""
