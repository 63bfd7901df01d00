"""Converting a model in place, undoing that, and reporting on it."""
