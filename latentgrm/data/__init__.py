"""Records, files, the prompt, the structure of traces, and the generated task."""
