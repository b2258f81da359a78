"""Object stores and web servers.

All requests are made by a fetcher process (`fetcher`, `transfers`), away from the trainer's GIL and
its forks. `stores` picks a backend for each URL: `s3`, `web` and `hub` go through `client`, and
`buckets` through obstore. Readers (`file`, `listing`, `catalog`) call the fetcher through `link`,
and read what it has put into the cache.
"""
