"""The onnxruntime back end: sessions, state buffers, and the passes that make a step fast."""
