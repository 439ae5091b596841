"""The fleet's OpenAI endpoint: keys, routing, a queue, and what users feel."""
