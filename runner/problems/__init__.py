"""Problems own data, scaling, the holdout and prediction, and build objectives."""
