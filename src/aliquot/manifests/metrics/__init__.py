"""Prometheus pages, and the series that HAMi's and KAI's dashboards expect on them."""
