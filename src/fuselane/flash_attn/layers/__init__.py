"""What flash-attn keeps under `layers`."""
