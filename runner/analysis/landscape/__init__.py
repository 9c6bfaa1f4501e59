"""Analysis of the loss landscape: curvature, barriers and statistics of minima."""
