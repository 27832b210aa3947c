"""Running a cluster: scheduling at 1,024 ranks, bottleneck diagnosis, and the cost of scraping metrics."""
