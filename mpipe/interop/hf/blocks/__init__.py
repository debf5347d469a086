"""The files of the models that run on `transformers`' own blocks."""
