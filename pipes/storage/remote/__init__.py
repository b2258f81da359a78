"""Object stores and web servers.

Each rank has a fetcher process (`fetcher`, `transfers`), which makes all requests away from the
trainer's GIL and its forks. There, `stores` picks a `Store` for each URL and repeats what fails
(`retry`):

    s3         botocore, which signs, parses, pages and finds regions
    hub        huggingface_hub
    buckets    obstore, for Google Cloud and Azure
    web        urllib3, whose `client` also carries the requests of the first two

Readers (`file`, `listing`, `catalog`) call the fetcher through `link`, and read what it has put
into the cache.
"""
