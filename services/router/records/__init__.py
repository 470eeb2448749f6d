"""Expiring records under a byte budget, in memory or in Redis. Sessions and stored responses are kept in them."""
