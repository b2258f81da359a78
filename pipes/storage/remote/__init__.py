"""Object stores and web servers.

All requests are made by a fetcher process (`fetcher`, `transfers`), because obstore hangs in a
forked child once the parent has used it. It has a backend for each kind of URL: `buckets`, `web`
and `hub`. Readers (`file`, `listing`, `catalog`) call it through `link`, and read what it has put
into the cache.
"""
