"""Analysis of result tables. No module in this package starts Ray on import."""
