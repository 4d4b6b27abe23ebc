"""An RNN encoder-decoder that learns pronunciation, using only luong_fused's public API. See docs/example.md."""
