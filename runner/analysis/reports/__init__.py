"""Results as text, HTML, LaTeX, CSV and IOHprofiler files."""
