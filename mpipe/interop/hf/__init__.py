"""The files of Hugging Face models."""
