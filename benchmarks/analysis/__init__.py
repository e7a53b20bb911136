"""From run directories and stored results to tables and figures."""
