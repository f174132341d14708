"""BERT-style encoders as programs. Each file does the job of its namesake for decoders."""
