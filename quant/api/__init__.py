"""What users give and get: the recipe, the report and errors. Nothing here loads NumPy."""
