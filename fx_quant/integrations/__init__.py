"""All that knows a modelling library. Each module is imported when a model of its library is met."""
