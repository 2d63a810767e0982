"""Code specific to a modelling library. Each module is imported when a model from its library is used."""
