"""A job is the settings, the model and the data, made definite."""
