"""Explanations of a judge's thoughts, and the interventions that test them."""
