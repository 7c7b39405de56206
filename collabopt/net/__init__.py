"""The network seen from above (`interfaces`), and its libp2p and DHT adapters."""
