"""The running operator: watches, the work queue, the cluster client and scraping."""
