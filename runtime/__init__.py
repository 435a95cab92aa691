"""The engine without its transport: messages, settings, scheduling and execution."""
