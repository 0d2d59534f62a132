"""What the text recipes share: characters, a transformer block, and sampling."""
