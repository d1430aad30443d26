"""An HTTP API in the forms of OpenAI and Anthropic."""
