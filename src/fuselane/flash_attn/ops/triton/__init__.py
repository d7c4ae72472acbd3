"""What flash-attn keeps under `ops.triton`. None of it needs Triton here."""
