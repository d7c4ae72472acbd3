"""What flash-attn keeps under `ops`."""
