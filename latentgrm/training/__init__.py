"""TRL trainers for both stages, and the pipeline that runs them from a recipe."""
