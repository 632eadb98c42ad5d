"""How fast a judge is beside the other ways to judge with a model of its shape: `latentgrm bench`."""
