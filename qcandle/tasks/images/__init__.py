"""Images in a chat: decoding them, and turning them into tokens of the prompt."""
