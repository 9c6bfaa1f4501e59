"""Progress listeners, and the rendering of progress as text."""
