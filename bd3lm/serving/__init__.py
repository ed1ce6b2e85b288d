"""`mode=serve`: an OpenAI-compatible server around `Engine.step`."""
