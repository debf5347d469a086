"""The contract that every kind of model keeps, and the kinds themselves. Nothing here talks to another rank."""
