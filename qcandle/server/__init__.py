"""An OpenAI-compatible HTTP API over the scheduler."""
