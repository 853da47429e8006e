"""Read each sort of transformers' modules into a part of the decoder."""
