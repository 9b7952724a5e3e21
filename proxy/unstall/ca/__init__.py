"""The certificate authority, and the trust bundles that clients and upstream connections use."""
