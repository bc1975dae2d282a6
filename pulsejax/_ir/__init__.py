"""The plan as data: values and their operations, and steps made of typed nodes."""
