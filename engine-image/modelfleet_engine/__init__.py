"""The bundled inference engine, which serves the OpenAI API with continuous batching."""
