"""One LLaMA, in any weight format."""
