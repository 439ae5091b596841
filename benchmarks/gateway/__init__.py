"""The gateway's figures in docs/gateway.md."""
