"""Real servers, the models that they serve, and faults to plant in them."""
